"""Decides what a fused layer returns where Praxis returns the attention probabilities.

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
    """Returns whether a user's class could receive this call's probabilities.

    It is False too if Praxis's attention could not compute them.
    """
    if functions.are_supplied_by(type(layer)):
        return False  # Praxis's attention would compute them without the functions.
    if isinstance(atten_mask, CarriedMask):
        return False  # The caller is one of Praxis's stacks, which drops them.
    dense = atten_mask.dense if isinstance(atten_mask, Mask) else None
    if dense is not None and dense.shape[1] > 1:
        return False  # Praxis's attention takes no mask that differs between heads.

    # Look for a user's class among the layer and the layers around it.
    while overrides.is_ours(type(layer)) or overrides.is_from_praxis(type(layer)):
        if not isinstance(layer.parent, nn.Module):
            # Below the top, a layer has no parent only inside a transform, which hides its caller.
            # That caller could be a user's class. The top itself has an empty path.
            return bool(layer.path)
        layer = layer.parent
    return True


def mark_for_explain(probabilities: jax.Array) -> jax.Array:
    """Returns the probabilities, marked so that `explain` sees whether the program builds them."""
    return linearity.mark_array(probabilities, "attention_probabilities")


class ProbabilitiesError(RuntimeError):
    """The error for any use of `UnavailableProbabilities` as an array."""


class _NoSuchAttribute(AttributeError, ProbabilitiesError):
    """The same error for an attribute. As an `AttributeError`, it lets `hasattr` return False."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class UnavailableProbabilities:
    """A placeholder for the probabilities, which raises an explanation when it is used.

    It is a pytree with no leaves, so it passes through JAX's transforms.
    """

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ProbabilitiesError(_MESSAGE)

    def __getattr__(self, name: str) -> NoReturn:
        raise _NoSuchAttribute(_MESSAGE)

    def __repr__(self) -> str:
        return f"<{_MESSAGE}>"

    __array__ = __jax_array__ = __getitem__ = __iter__ = __len__ = __float__ = __neg__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __pow__ = __matmul__ = __lt__ = __gt__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = __le__ = __ge__ = _refuse
