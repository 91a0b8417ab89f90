"""The job that `praxis-cudnn-attn train` runs when it is given no experiment."""

from praxis_cudnn_attn import make_pax_importable

make_pax_importable()

from paxml import experiment_registry

from praxis_cudnn_attn.demo.experiments import HelpTextData, HelpTextLm
from praxis_cudnn_attn.pax import CudnnAttentionMixin

__all__ = ["HelpTextData", "HelpTextLm", "TinyLm"]


# Paxml finds an experiment by the module that defines it, so this one is defined here.
@experiment_registry.register
class TinyLm(CudnnAttentionMixin, HelpTextLm):
    """The demo's language model, with fused attention."""

    USE_CUDNN_FLASH_ATTENTION = True
