"""Fused counterparts of users' own subclasses, made on demand.

The counterpart of `Theirs(DotProductAttention)` derives from `(Theirs, CudnnDotProductAttention)`.
That puts our methods between theirs and Praxis's, so their calls to `super()` are fused.

Saved configs and pickles name such a class by an attribute of this module, whose name spells out
both bases. Asking for that attribute makes the class again.
"""

import functools
import pkgutil
from typing import Any

from praxis_cudnn_attn.layers import linearity, overrides, relative_bias

_BETWEEN = "+"


@functools.cache
def counterpart(theirs: type, ours: type) -> type:
    name = _BETWEEN.join(f"{cls.__module__}:{cls.__qualname__}" for cls in (theirs, ours))
    name = name.replace(".", "/")  # a dot would be read as a nested class

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Surrounds their `__call__`, which may replace Praxis's and so never reach ours."""
        with relative_bias.described(self), overrides.layers_reached() as reached:
            result = super(derived, self).__call__(*args, **kwargs)
        if self.path not in reached:
            call = f"super().{self._replaced_method}"
            linearity.report(
                f"{theirs.__name__} does not call {call}, so no fused kernel ran; "
                f"call {call} for the attention itself."
            )
        return result

    derived: Any
    namespace: dict[str, Any] = {
        "__module__": __name__,
        "__qualname__": name,
        "__doc__": theirs.__doc__,
    }
    if hasattr(ours, "backend"):
        namespace["__call__"] = __call__
    globals()[name] = derived = type(theirs)(theirs.__name__, (theirs, ours), namespace)
    return derived


def original(cls: type) -> type:
    """The user's class from which `cls` was made, or `cls` if it was not made here."""
    return cls.__bases__[0] if cls.__module__ == __name__ else cls


def __getattr__(name: str) -> type:
    if name.count(_BETWEEN) != 1:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return counterpart(*map(pkgutil.resolve_name, name.replace("/", ".").split(_BETWEEN)))
