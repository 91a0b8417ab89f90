"""The peers, which are the implementations of attention that the benchmark compares.

Those for training are Praxis templates, so that each fits every scope. `decoding` has what each
peer runs on a cache, and `flex` has PyTorch's.
"""

from praxis_cudnn_attn import make_pax_importable

make_pax_importable()

from collections.abc import Collection
from typing import Any

import jax
from jax import Array
from praxis import layers, pax_fiddle

from praxis_cudnn_attn.attention.checks import reference
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.target import current_target
from praxis_cudnn_attn.layers.dot_product import CudnnDotProductAttention
from praxis_cudnn_attn.tools.bench import flex
from praxis_cudnn_attn.tools.bench.workloads import Workload

SIXTEEN_BITS = "16-bit"
TWO_CALLS = "two-calls"
PEERS = {
    "stock": "Praxis's DotProductAttention",
    "fused": "this package, after fuse_attention",
    "drop-in": "this package, with only tr_atten_tpl set",
    "triton": "this package, with backend='triton'",
    "cudnn-packed": "this package, with backend='cudnn'",
    "cudnn-dense": "JAX's cuDNN call with a T×S mask",
    "cudnn-causal": "JAX's cuDNN call with the causal flag alone, whatever the mask: the floor",
    flex.NAME: "PyTorch's FlexAttention, where it is installed",
    "jax.nn": "JAX's own function, for decoding",
    "copy": "a copy that moves as many bytes as a full cache holds: the floor, for decoding",
    SIXTEEN_BITS: "this package on the same cache in bfloat16, for a cache of 8 bits",
    TWO_CALLS: "this package with a call for the prompt and one for the rest, for a mixed batch",
}
_FOR_DECODING = ("jax.nn", "copy", SIXTEEN_BITS, TWO_CALLS)
# The patterns of cache on which `fused` is compared with these peers, and not with the usual ones.
_SPECIAL_PEERS = {
    "int8": [SIXTEEN_BITS],
    "fp8": [SIXTEEN_BITS],
    "mixed": [TWO_CALLS],
    "latent": ["copy"],
}
OURS = ("fused", "drop-in")  # the two ways in which a user would use this package
# The backend that each of these peers asks for.
BACKENDS = {"fused": "auto", "triton": "triton", "cudnn-packed": "cudnn"}
REFERENCE = "reference"  # stock Praxis around `reference.attend`: none of the code that it checks


def usual_peers(workload: Workload) -> list[str]:
    """Returns the peers to measure on a workload, if the user names none."""
    if workload.scope == "decode":
        if workload.pattern in _SPECIAL_PEERS:
            return ["fused", *_SPECIAL_PEERS[workload.pattern]]
        return ["stock", "fused", "jax.nn", "copy"]
    if workload.scope in ("step", "longest", "generate") or workload.devices > 1:
        return ["stock", "fused"]
    if current_target().platform != "cuda":
        return ["stock", *OURS]
    left_out = _FOR_DECODING if flex.can_run(workload) else (*_FOR_DECODING, flex.NAME)
    return [peer for peer in PEERS if peer not in left_out]


def computes_the_workload(peer: str, workload: Workload) -> bool:
    """Returns False for a peer that computes something else, and only gives a floor on the time."""
    if peer == "cudnn-causal":
        return workload.pattern == "causal"
    return peer != "copy"


def cudnn_call(peer: str, workload: Workload, launches: Collection[str]) -> str | None:
    """Names the kind of call that a peer makes to cuDNN, or returns None if it makes none.

    For our peers it is read from `launches`, the names of the kernels that the data reaches. On an
    old cuDNN, even `cudnn-packed` cannot make the packed call.
    """
    if peer == "cudnn-dense" or "cudnn with a dense bias" in launches:
        return "T×S bias"
    if "cudnn packed" in launches:
        return "packed"
    if peer == "cudnn-causal" or "cudnn" in launches:
        return "whole rows" if peer == "cudnn-causal" or workload.only_causal else "padded rows"
    return None


def takes_structure(peer: str) -> bool:
    """Returns whether a peer is given a `Mask`, and not a T×S array."""
    return peer in BACKENDS


def template(peer: str, workload: Workload) -> Any:
    """Returns the config of a peer's attention layer, without its sizes."""
    if peer in _FOR_DECODING:
        raise NotImplementedError("it takes only a step of decoding")
    config = {
        "stock": pax_fiddle.Config(layers.DotProductAttention),
        **{
            name: pax_fiddle.Config(CudnnDotProductAttention, backend=backend)
            for name, backend in BACKENDS.items()
        },
        "drop-in": pax_fiddle.Config(CudnnDotProductAttention),
        "cudnn-dense": pax_fiddle.Config(_CudnnDense),
        "cudnn-causal": pax_fiddle.Config(_CudnnCausal),
        REFERENCE: pax_fiddle.Config(_Reference),
    }[peer]
    if workload.pattern == "bias":
        config.relative_bias_tpl = pax_fiddle.Config(layers.RelativeBias)
    return config.set(
        atten_logit_cap=workload.logit_cap, internal_enable_per_dim_scale=False, use_bias=False
    )


class _Peer(layers.DotProductAttention):
    """Praxis's layer, with its attention replaced by a subclass's `_attend`."""

    def _dot_atten(
        self, query: Array, key: Array, value: Array, atten_mask: Array, bias: Array | None = None
    ) -> tuple[Array, None]:
        allowed = atten_mask == 0
        bias = None if bias is None else bias.astype(query.dtype)
        return self._attend(self._scale_query(query), key, value, bias, allowed), None


class _Reference(_Peer):
    """Runs the plain attention against which the peers are checked."""

    def _attend(self, query: Array, key: Array, value: Array, bias: Any, allowed: Any) -> Array:
        mask = Mask(dense=allowed)
        out = reference.attend(query, key, value, mask, bias=bias, logit_cap=self.atten_logit_cap)
        return out.astype(query.dtype)


class _CudnnDense(_Peer):
    """Runs JAX's call of cuDNN with the T×S mask."""

    def _attend(self, query: Array, key: Array, value: Array, bias: Any, allowed: Any) -> Array:
        if self.atten_logit_cap:
            raise NotImplementedError("JAX's call of cuDNN takes no logit cap")
        return jax.nn.dot_product_attention(
            query, key, value, bias, allowed, scale=1.0, implementation="cudnn"
        )


class _CudnnCausal(_Peer):
    """Runs JAX's call of cuDNN with only the causal flag, and ignores the mask and the bias."""

    def _attend(self, query: Array, key: Array, value: Array, bias: Any, allowed: Any) -> Array:
        return jax.nn.dot_product_attention(
            query, key, value, scale=1.0, is_causal=True, implementation="cudnn"
        )
