"""When a fused layer runs on a kernel, when it stays stock, and what it refuses."""

import jax.numpy as jnp
import numpy as np
import pytest
from praxis import layers, pax_fiddle
from praxis.layers import base_ops, conformers

from praxis_cudnn_attn import CudnnDotProductAttention, testing
from praxis_cudnn_attn.attention import selection
from tests.support import samples
from tests.support.choices import call_layer


class OwnEinsum(base_ops.EinsumOp):
    pass


class OwnLogits(CudnnDotProductAttention):
    def _atten_logits(self, query, key):
        return 2 * super()._atten_logits(query, key)


class FusedBeforeAWindow(CudnnDotProductAttention, conformers.DotProductAttentionWithContext):
    pass


@pytest.mark.filterwarnings("ignore:Explicitly requested dtype int64")  # by Praxis's ngrammer
@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ({"qk_einsum_tpl": pax_fiddle.Config(OwnEinsum)}, "qk_einsum_tpl is OwnEinsum"),
        ({"cls": OwnLogits}, "OwnLogits overrides _atten_logits"),
        ({"cls": FusedBeforeAWindow, "left_context": 3}, "WithContext overrides _dot_atten"),
        ({"verbosity": 4}, "summaries at verbosity 4"),
        (
            {
                "atten_dropout_prob": 0.1,
                "dropout_tpl": pax_fiddle.Config(layers.Dropout, noise_shape_broadcast_dims=[1]),
            },
            "not plain dropout",
        ),
        (
            {
                "ngrammer_tpl": pax_fiddle.Config(
                    layers.VQNgrammer,
                    num_heads=samples.HEADS,
                    dim_per_head=samples.HEAD_DIM,
                    num_clusters=2,
                    ngram_vocab_size=64,
                    ngram_emb_dim=samples.HEAD_DIM,
                    concat_ngrams=False,
                    ngram_using_attention_scores=True,
                )
            },
            "ngrammer reads the attention probabilities",
        ),
    ],
    ids=["einsum", "override", "later override", "summaries", "dropout", "ngrammer"],
)
def test_what_a_kernel_would_skip_stays_stock(case, reason, log):
    with testing.emulated_cudnn():
        _, probs = call_layer(fprop_dtype=jnp.bfloat16, **case)
    assert probs.shape == (2, samples.HEADS, samples.LENGTH, samples.LENGTH)
    assert reason in log()[0]
    with pytest.raises(selection.BackendError, match=reason):
        call_layer(backend="blockwise", **case)


@pytest.mark.parametrize(
    "use", [jnp.mean, np.asarray, lambda p: p[0], lambda p: 2 * p, lambda p: p.shape]
)
def test_using_the_probabilities_gives_a_clear_error(use):
    _, probs = call_layer(backend="blockwise")
    with pytest.raises(
        (RuntimeError, TypeError), match=r"Set backend='stock'|UnavailableProbabilities"
    ):
        use(probs)


def test_a_float32_model_can_opt_in_to_cudnn():
    with testing.emulated_cudnn():
        out, _ = call_layer(backend="cudnn", attention_dtype=jnp.bfloat16)
    assert out.dtype == jnp.float32


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (
            np.zeros((2, samples.LENGTH), np.float32),
            r"shape \[1 or B, 1, 1 or T, S\].*got \(2, 48\)",
        ),
        (np.zeros((2, 1, 1, samples.LENGTH), bool), "got booleans"),
    ],
    ids=["shape", "booleans"],
)
def test_a_bad_atten_mask(mask, message):
    with pytest.raises(ValueError, match=message):
        call_layer(mask=mask)
