"""The table of forms. Within a backend, a call's data takes the first row that it fits."""

from praxis_cudnn_attn.attention import preferences as general
from praxis_cudnn_attn.attention.dispatch import cudnn, splash
from praxis_cudnn_attn.attention.dispatch.form import Form

FORMS: tuple[Form, ...] = (
    cudnn.AfterACache(),
    cudnn.Bias(),
    cudnn.Rows(),
    cudnn.Packed(),
    cudnn.Packed(as_bidirectional=True),
    cudnn.MaskAsBias(),
    general.Triton(),
    splash.Segments(),
    splash.Recognised(causal=True),
    splash.Recognised(causal=False),
    general.Blockwise(),
    general.Stock(),
)

# A tuning file may put others first.
AUTO_ORDER = "cudnn", "triton", "splash", "blockwise", "stock"

# For the data that none of a backend's own forms fits: the first of these that can run.
FALLBACKS: tuple[Form, ...] = general.Triton(), general.Blockwise()


def of(backend: str) -> list[Form]:
    return [form for form in FORMS if form.backend == backend]
