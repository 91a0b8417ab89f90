"""Makes the fused counterparts of users' own subclasses, on demand.

The counterpart of `Theirs(DotProductAttention)` derives from `(Theirs, CudnnDotProductAttention)`.
That puts our methods between theirs and Praxis's, so their calls to `super()` are fused.

Saved configs and pickles name such a class by an attribute of this module, whose name spells out
both bases. Asking for that attribute makes the class again.
"""

import functools
import pkgutil
from typing import Any

from praxis_cudnn_attn.layers import linearity, overrides, relative_bias

_SEPARATOR = "+"  # between the two bases, in the name of a counterpart


@functools.cache
def counterpart(theirs: type, ours: type) -> type:
    """Returns the class that derives from a user's class and then from one of our fused classes."""
    name = _SEPARATOR.join(f"{cls.__module__}:{cls.__qualname__}" for cls in (theirs, ours))
    name = name.replace(".", "/")  # Pickle would read a dot as a nested class.

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Runs the user's `__call__`, and reports if it never reaches the fused attention.

        The bias is described here, since the user's method may replace ours along with Praxis's.
        """
        with relative_bias.describing_bias(self), overrides.layers_reached() as reached:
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
    is_attention_layer = hasattr(ours, "backend")  # and not a model or a stack
    if is_attention_layer:
        namespace["__call__"] = __call__
    metaclass = type(theirs)
    derived = metaclass(theirs.__name__, (theirs, ours), namespace)
    globals()[name] = derived
    return derived


def original_class(cls: type) -> type:
    """Returns the user's class from which `cls` was made, or `cls` if it was not made here."""
    return cls.__bases__[0] if cls.__module__ == __name__ else cls


def __getattr__(name: str) -> type:
    """Makes the counterpart that a saved config or a pickle names."""
    if name.count(_SEPARATOR) != 1:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    theirs, ours = name.replace("/", ".").split(_SEPARATOR)
    return counterpart(pkgutil.resolve_name(theirs), pkgutil.resolve_name(ours))
