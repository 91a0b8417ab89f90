"""The second result of a fused layer, where Praxis returns the attention probabilities.

If a user's class could receive them, they are Praxis's own array, which `jit` builds only if it is
read. Otherwise they are a placeholder, so that they cost nothing outside `jit` or as its result.
"""

import dataclasses
from typing import Any, NoReturn

import jax
from flax import linen as nn

from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.layers import functions, linearity, overrides
from praxis_cudnn_attn.layers.praxis_masks import CarriedMask

_MESSAGE = (
    "The attention probabilities are not available: a fused kernel never builds them. "
    "Set backend='stock' on the layers whose probabilities you need. "
    "A layer with a mask or score function has none on any backend."
)


def may_be_read(layer: Any, atten_mask: Any) -> bool:
    """Whether a user's class could receive this call's probabilities."""
    if functions.are_supplied_by(type(layer)):
        return False  # Praxis's attention would give them without the functions
    if isinstance(atten_mask, CarriedMask):  # then the caller is Praxis's stack, which drops them
        return False
    dense = atten_mask.dense if isinstance(atten_mask, Mask) else None
    if dense is not None and dense.shape[1] > 1:
        return False  # Praxis's attention takes no mask for each head, so it has no result to give
    while overrides.is_ours(type(layer)) or overrides.is_from_praxis(type(layer)):
        if not isinstance(layer.parent, nn.Module):
            # Below the top, a layer has no parent only inside a transform, which hides its caller.
            return bool(layer.path)
        layer = layer.parent
    return True


def marked(probabilities: jax.Array) -> jax.Array:
    """Lets `explain` see whether the program builds them."""
    return linearity.marked(probabilities, "attention_probabilities")


class ProbabilitiesError(RuntimeError):
    pass


class _NoSuchAttribute(AttributeError, ProbabilitiesError):
    """Lets `hasattr` answer."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class UnavailableProbabilities:
    """Passes through JAX's transforms, and explains itself to whoever uses it."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ProbabilitiesError(_MESSAGE)

    def __getattr__(self, name: str) -> NoReturn:
        raise _NoSuchAttribute(_MESSAGE)

    def __repr__(self) -> str:
        return f"<{_MESSAGE}>"

    __array__ = __jax_array__ = __getitem__ = __iter__ = __len__ = __float__ = __neg__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __pow__ = __matmul__ = __lt__ = __gt__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = __le__ = __ge__ = _refuse
