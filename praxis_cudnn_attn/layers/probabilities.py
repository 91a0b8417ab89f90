"""What a fused layer returns where Praxis returns the attention probabilities."""

import dataclasses
from typing import Any, NoReturn

import jax

_MESSAGE = (
    "The attention probabilities are not available: a fused kernel never builds them. "
    "Set backend='stock' on the layers whose probabilities you need."
)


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
