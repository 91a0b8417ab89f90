"""Carries the mask and score functions that a subclass of a fused layer supplies.

The functions are made in `__call__` or `extend_step`, where the layer's inputs are at hand. They
are needed further down, where the attention is planned. Praxis's code lies between the two and has
no argument for them, so they travel in a context variable.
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

# The methods in which a subclass makes its functions. The fused classes define neither, since a
# default would hide the method of a later base class.
MAKERS = "make_mask_mod", "make_score_mod"


class Functions(NamedTuple):
    """A layer's mask function and score function, either of which may be absent."""

    mask_mod: Callable[..., Any] | None = None
    score_mod: Callable[..., Any] | None = None

    def map_indices(self, convert: Callable[..., Sequence[Array]]) -> "Functions":
        """Returns functions that pass their four indices through `convert`, and then call these."""
        mask_mod, score_mod = self
        mapped = Functions()
        if mask_mod is not None:
            mapped = mapped._replace(mask_mod=lambda *indices: mask_mod(*convert(*indices)))
        if score_mod is not None:
            mapped = mapped._replace(
                score_mod=lambda score, *indices: score_mod(score, *convert(*indices))
            )
        return mapped

    def add_to_mask(self, mask: Mask) -> Mask:
        """Returns a mask that allows only what both `mask` and the mask function allow."""
        if self.mask_mod is None:
            return mask
        return mask & Mask(mask_mod=self.mask_mod, q_offset=mask.q_offset)


@dataclasses.dataclass
class _Call:
    """The running `__call__` or `extend_step` of a layer that supplies functions."""

    path: tuple[str, ...]  # the layer's path in the model
    tokens: tuple[int, ...]  # B and T
    time_step: Array | None  # None unless the call is a step
    is_cross_attention: bool
    functions: Functions = dataclasses.field(default_factory=Functions)
    is_taken: bool = False  # whether a plan has taken the functions


_running: contextvars.ContextVar[_Call | None] = contextvars.ContextVar("running", default=None)


def are_supplied_by(cls: type) -> bool:
    """Returns whether a layer's class has a method that makes a mask or score function."""
    return any(hasattr(cls, name) for name in MAKERS)


@contextlib.contextmanager
def make_for_call(
    layer: Any,
    inputs: Array,
    segment_pos: Array | None,
    time_step: Any = None,
    is_cross_attention: bool = False,
) -> Iterator[None]:
    """Makes the layer's functions, if it supplies any, and holds them for the length of one call.

    Args:
      layer: The layer that is being called.
      inputs: The queries' `[B,T,D]` inputs. A step of one token may give `[B,D]`.
      segment_pos: Their `[B,T]` positions within their documents, if known. A step may give `[B]`,
        which is the position of each row's last token.
      time_step: The index in the cache of a step's first token. None in training and prefill.
      is_cross_attention: Whether the keys come from other inputs.

    Raises:
      ValueError: If the call ends and no plan has taken the functions, so that they had no effect.
    """
    if not are_supplied_by(type(layer)):
        yield
        return

    is_step = time_step is not None
    if is_step:
        time_step = jnp.asarray(time_step, jnp.int32)
    if is_step and inputs.ndim == 2:
        inputs = inputs[:, None]
    batch, length = inputs.shape[:2]
    positions = _positions(segment_pos, time_step, batch, length)

    call = _Call(layer.path, (batch, length), time_step, is_cross_attention)
    token = _running.set(call)
    try:
        call.functions = Functions(
            mask_mod=_make_function(layer, "make_mask_mod", inputs, positions),
            score_mod=_make_function(layer, "make_score_mod", inputs, positions),
        )
        yield
    finally:
        _running.reset(token)

    if not call.is_taken:
        method = "_dot_atten_one_step" if is_step else "_dot_atten"
        raise ValueError(
            f"{type(layer).__name__} supplies a mask or score function, but its {method} never "
            f"reached the fused one, which applies them. Call super().{method}."
        )


def _positions(
    segment_pos: Array | None, time_step: Array | None, batch: int, length: int
) -> Array:
    """Returns the tokens' `[B,T]` positions in their documents, if known, or else in their rows."""
    if segment_pos is None:
        start = 0 if time_step is None else time_step
        segment_pos = jnp.arange(length, dtype=jnp.int32)[None] + start
    elif time_step is not None and segment_pos.ndim == 1:
        last_position = segment_pos[:, None]
        segment_pos = last_position + jnp.arange(1 - length, 1, dtype=segment_pos.dtype)[None]
    return jnp.broadcast_to(segment_pos.reshape(-1, length), (batch, length))


def is_cross_attention(layer: Any, query_vec: Array, key_vec: Array) -> bool:
    """Guesses, from the layer's name and the shapes, whether a call is cross attention.

    Praxis says so only in `extend_step`. That the keys are another array than the queries proves
    nothing, since a subclass may change its own keys.
    """
    return layer.name == "cross_attention" or query_vec.shape[:2] != key_vec.shape[:2]


def _make_function(
    layer: Any, name: str, inputs: Array, positions: Array
) -> Callable[..., Any] | None:
    """Calls one of the layer's `MAKERS`, if it has that method, and checks the result."""
    if not hasattr(type(layer), name):
        return None
    function = getattr(layer, name)(inputs, positions)
    if not (function is None or callable(function)):
        raise TypeError(
            f"Expected {type(layer).__name__}.{name} to return a function of one logit, or None, "
            f"got {type(function).__name__}. Return a function that indexes it."
        )
    return function


def take_for_plan(layer: Any, needs_stock: Sequence[Refusal]) -> Functions:
    """Returns the functions of the running call, and notes that a plan has taken them.

    In a step, the returned functions take a query index that counts from the step's first token.

    Raises:
      ValueError: If the layer supplies functions and `needs_stock` is not empty, since Praxis's
        own attention would drop them.
    """
    if not are_supplied_by(type(layer)):
        return Functions()
    if needs_stock:
        raise ValueError(
            f"{type(layer).__name__} supplies a mask or score function, which Praxis's own "
            f"attention cannot apply, but it needs that attention, since {needs_stock[0]}."
        )
    call = _running_call(layer)
    call.is_taken = True
    start = call.time_step
    if start is None:
        return call.functions
    return call.functions.map_indices(lambda b, h, q_idx, kv_idx: (b, h, q_idx + start, kv_idx))


def refuse_short_arrays(layer: Any, kv_len: int) -> None:
    """Raises if, in a step, one of the layer's functions reads past the end of an array.

    That happens when the array holds only the step's new tokens, and JAX would clamp the index.
    """
    if not are_supplied_by(type(layer)):
        return
    call = _running_call(layer)

    # Each probe is `(b, h, q_idx, kv_idx)`, with one of the two positions at the end of the cache.
    # The other is unknown, since a table that is indexed by their distance may be short on purpose.
    zero = np.int32(0)
    last = np.int32(kv_len - 1)
    unknown = jax.ShapeDtypeStruct((), jnp.int32)
    probes: dict[str, tuple[Any, ...]] = {"kv_idx": (zero, zero, unknown, last)}
    # A single query finds its own entry in an array of new tokens, since JAX clamps the index.
    if call.tokens[1] > 1 and not call.is_cross_attention:
        probes["q_idx"] = (zero, zero, last, unknown)

    unknown_score = jax.ShapeDtypeStruct((), jnp.float32)
    for maker, function in zip(MAKERS, call.functions, strict=True):
        if function is None:
            continue
        for name, indices in probes.items():
            arguments = (unknown_score, *indices) if maker == "make_score_mod" else indices
            lookup = overrun.find_first(function, arguments)
            if lookup is not None:
                raise ValueError(
                    f"Expected each array that {type(layer).__name__}.{maker}'s function indexes "
                    f"by {name} to cover the cache's {kv_len} keys, got one of shape "
                    f"{lookup.shape}, whose axis {lookup.axis} is read at {lookup.read_at}. While "
                    "decoding, the inputs hold only the new tokens: pass the array through "
                    "self.for_all_keys. If it is meant to be short, use jnp.clip on the index."
                )


def for_all_keys(layer: Any, name: str, values: Array) -> Array:
    """Keeps `values` in the decode state, and returns them after those of any earlier tokens.

    This implements `FusedAttention.for_all_keys`, which describes the arguments.
    """
    call = _running_call(layer)
    values = jnp.asarray(values)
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

    state_name = f"for_all_keys_{name}"  # The prefix keeps it apart from Praxis's own states.
    if call.time_step is None:
        caches.init_state(layer, state_name, values)
        return values
    return caches.extend_state(layer, state_name, values, call.time_step)


def _running_call(layer: Any) -> _Call:
    """Returns the layer's running call, or raises if there is none."""
    call = _running.get()
    if call is None or call.path != layer.path:
        raise ValueError(
            f"{type(layer).__name__}'s mask and score functions are made in the fused __call__ and "
            "extend_step, and neither is running. Call the same method through super()."
        )
    return call
