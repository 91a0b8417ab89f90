"""The mask and score functions that a subclass of a fused layer supplies.

They are made where the layer's inputs are at hand, in `__call__` or `extend_step`, and taken where
its attention is planned. Praxis's code lies between the two, so they travel beside it.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from praxis_cudnn_attn.attention.functions import overrun
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.types import Refusal
from praxis_cudnn_attn.layers import caches

# The fused classes define neither, since a default would hide one from a later base class.
MAKERS = "make_mask_mod", "make_score_mod"


class Functions(NamedTuple):
    mask_mod: Callable[..., Any] | None = None
    score_mod: Callable[..., Any] | None = None

    def at(self, where: Callable[..., Sequence[Array]]) -> "Functions":
        """The same functions, for indices that `where` maps to those that they expect."""
        mask_mod, score_mod = self
        return Functions(
            mask_mod and (lambda *indices: mask_mod(*where(*indices))),
            score_mod and (lambda score, *indices: score_mod(score, *where(*indices))),
        )

    def within(self, mask: Mask) -> Mask:
        if self.mask_mod is None:
            return mask
        return mask & Mask(mask_mod=self.mask_mod, q_offset=mask.q_offset)


@dataclasses.dataclass
class _Call:
    path: tuple[str, ...]
    tokens: tuple[int, ...]  # B and T
    time_step: Array | None  # None unless it is a step
    is_cross_attention: bool
    functions: Functions = dataclasses.field(default_factory=Functions)
    is_taken: bool = False


_running: contextvars.ContextVar[_Call | None] = contextvars.ContextVar("running", default=None)


def are_supplied_by(cls: type) -> bool:
    return any(hasattr(cls, name) for name in MAKERS)


@contextlib.contextmanager
def made(
    layer: Any,
    inputs: Array,
    segment_pos: Array | None,
    time_step: Any = None,
    is_cross_attention: bool = False,
) -> Iterator[None]:
    """Makes the layer's functions for one call, inside which they must be `taken`."""
    if not are_supplied_by(type(layer)):
        yield
        return
    start = None if time_step is None else jnp.asarray(time_step, jnp.int32)
    if start is not None and inputs.ndim == 2:
        inputs = inputs[:, None]
    batch, length = inputs.shape[:2]
    if segment_pos is None:
        segment_pos = jnp.arange(length, dtype=jnp.int32)[None] + (0 if start is None else start)
    elif start is not None and segment_pos.ndim == 1:  # that of each row's last token
        segment_pos = (
            segment_pos[:, None] + jnp.arange(1 - length, 1, dtype=segment_pos.dtype)[None]
        )
    positions = jnp.broadcast_to(segment_pos.reshape(-1, length), (batch, length))
    call = _Call(layer.path, (batch, length), start, is_cross_attention)
    token = _running.set(call)
    try:
        call.functions = Functions(*(_make(layer, name, inputs, positions) for name in MAKERS))
        yield
    finally:
        _running.reset(token)
    if not call.is_taken:
        method = "_dot_atten" if start is None else "_dot_atten_one_step"
        raise ValueError(
            f"{type(layer).__name__} supplies a mask or score function, but its {method} never "
            f"reached the fused one, which applies them. Call super().{method}."
        )


def is_cross_attention(layer: Any, query_vec: Array, key_vec: Array) -> bool:
    """Outside `extend_step`, Praxis does not say. A subclass may well change its own keys."""
    return layer.name == "cross_attention" or query_vec.shape[:2] != key_vec.shape[:2]


def _make(layer: Any, name: str, inputs: Array, positions: Array) -> Callable[..., Any] | None:
    function = getattr(layer, name)(inputs, positions) if hasattr(type(layer), name) else None
    if not (function is None or callable(function)):
        raise TypeError(
            f"Expected {type(layer).__name__}.{name} to return a function of one logit, or None, "
            f"got {type(function).__name__}. Return a function that indexes it."
        )
    return function


def taken(layer: Any, needs_stock: Sequence[Refusal]) -> Functions:
    """The functions of the call that is running. Praxis's own attention would drop them."""
    if not are_supplied_by(type(layer)):
        return Functions()
    if needs_stock:
        raise ValueError(
            f"{type(layer).__name__} supplies a mask or score function, which Praxis's own "
            f"attention cannot apply, but it needs that attention, since {needs_stock[0]}."
        )
    call = _call_of(layer)
    call.is_taken = True
    start = call.time_step
    if start is None:
        return call.functions
    return call.functions.at(lambda b, h, query, key: (b, h, query + start, key))


def refuse_short_arrays(layer: Any, kv_len: int) -> None:
    """Raises if a step's function reads past the end of an array, as it does one of new tokens."""
    if not are_supplied_by(type(layer)):
        return
    call = _call_of(layer)
    zero, last, unknown = np.int32(0), np.int32(kv_len - 1), jax.ShapeDtypeStruct((), jnp.int32)
    # Only one index is known at a time, since a table by distance may be short on purpose.
    probes: dict[str, tuple[Any, ...]] = {"kv_idx": (zero, zero, unknown, last)}
    # Whatever its index, a single query finds its own entry in an array of new tokens.
    if call.tokens[1] > 1 and not call.is_cross_attention:
        probes["q_idx"] = (zero, zero, last, unknown)
    scores = (), (jax.ShapeDtypeStruct((), jnp.float32),)  # only the score function takes one
    for maker, function, score in zip(MAKERS, call.functions, scores, strict=True):
        if function is None:
            continue
        for name, indices in probes.items():
            if found := overrun.first(function, (*score, *indices)):
                raise ValueError(
                    f"Expected each array that {type(layer).__name__}.{maker}'s function indexes "
                    f"by {name} to cover the cache's {kv_len} keys, got one of shape "
                    f"{found.shape}, whose axis {found.axis} is read at {found.read_at}. While "
                    "decoding, the inputs hold only the new tokens: pass the array through "
                    "self.for_all_keys. If it is meant to be short, use jnp.clip on the index."
                )


def for_all_keys(layer: Any, name: str, values: Array) -> Array:
    call, values = _call_of(layer), jnp.asarray(values)
    if values.shape[:2] != call.tokens:
        raise ValueError(
            f"Expected the values of {name!r} to start with the axes [B,T] = {call.tokens} of the "
            f"layer's inputs, got {values.shape}."
        )
    if call.is_cross_attention:
        raise ValueError(
            f"{type(layer).__name__} calls for_all_keys in cross attention, where its inputs are "
            "not the keys. Give the Transformer a cross_atten_tpl of another class."
        )
    name = f"for_all_keys_{name}"  # so that it is none of Praxis's
    if call.time_step is None:
        caches.start(layer, name, values)
        return values
    return caches.extended(layer, name, values, call.time_step)


def _call_of(layer: Any) -> _Call:
    call = _running.get()
    if call is None or call.path != layer.path:
        raise ValueError(
            f"{type(layer).__name__}'s mask and score functions are made in the fused __call__ and "
            "extend_step, and neither is running. Call the same method through super()."
        )
    return call
