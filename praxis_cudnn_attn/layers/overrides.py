"""Tells users' classes from known ones, and finds the overrides that a kernel would skip.

In this file, `theirs` is a user's class, and `ours` is one of this package's fused layers.
"""

import contextlib
import contextvars
import inspect
from collections.abc import Collection, Iterator
from typing import Any

from praxis_cudnn_attn.attention.types import Refusal

_BEFORE_THE_KERNEL = (
    "change the queries and keys in `_dot_atten`, and then call `super()._dot_atten`"
)

# The stock methods that a kernel replaces, each with what to do in place of overriding it.
_REPLACED = {
    "_atten_logits": f"{_BEFORE_THE_KERNEL}; a bias can be passed on as its `relative_bias`",
    "_atten_context": "change the queries and keys in `_qkv` or `_maybe_rope`",
    "_cap_logits": "set `atten_logit_cap`, if a tanh will do",
    "_log_softmax_with_extra_logit": "set `attention_extra_logit`, if a constant will do",
}

# A set of layers' paths for each `layers_reached` that is open.
_reached: contextvars.ContextVar[tuple[set[tuple[str, ...]], ...]] = contextvars.ContextVar(
    "reached", default=()
)


def is_from_praxis(class_or_function: Any) -> bool:
    """Returns whether Praxis defines this class or function."""
    return str(getattr(class_or_function, "__module__", "")).startswith("praxis.")


def is_ours(cls: Any) -> bool:
    """Returns whether this folder defines the class.

    The classes that `derived` makes do not count, since they hold a user's code.
    """
    package, _, module = str(getattr(cls, "__module__", "")).rpartition(".")
    return package == __package__ and module != "derived"


def stock_ancestor(cls: type) -> type:
    """Returns the first of Praxis's classes in the method resolution order of `cls`."""
    return next(filter(is_from_praxis, cls.__mro__))


@contextlib.contextmanager
def layers_reached() -> Iterator[set[tuple[str, ...]]]:
    """Collects the paths of the layers whose fused method runs, which an override may bypass."""
    paths: set[tuple[str, ...]] = set()
    token = _reached.set((*_reached.get(), paths))
    try:
        yield paths
    finally:
        _reached.reset(token)


def note_reached(layer: Any) -> None:
    """Tells each open `layers_reached` that this layer's fused method is running."""
    for paths in _reached.get():
        paths.add(layer.path)


def skipped_overrides(
    theirs: type, ours: type, method: str, also_replaced: Collection[str] = ()
) -> Iterator[Refusal]:
    """Yields a refusal for each override in `theirs`, or in its bases, that `ours` would skip.

    Args:
      theirs: The class to examine.
      ours: The fused class that it derives from, or would derive from.
      method: The stock method that `ours` replaces. An override of it is skipped only if its class
        comes after `ours` in the method resolution order.
      also_replaced: Other methods that the kernel replaces, beyond those in `_REPLACED`.
    """
    replaced = {*_REPLACED, *also_replaced}
    for cls in theirs.__mro__:
        if cls in ours.__mro__:
            continue
        for name in sorted(vars(cls).keys() & replaced):
            reason = f"{cls.__name__} overrides {name}, which a fused kernel would skip"
            yield Refusal(reason, _REPLACED.get(name, "call super() from _dot_atten_one_step"))
        if method in vars(cls) and issubclass(theirs, ours) and _comes_after(cls, ours, theirs):
            reason = f"{cls.__name__} overrides {method}, which a fused kernel would skip"
            yield Refusal(reason, f"list it before {ours.__name__} among the bases")


def obstacles_to_fusing(theirs: type, ours: type, method: str) -> Iterator[Refusal]:
    """Yields each reason why a subclass of a stock class cannot be given `ours` as a second base.

    `method` is the stock method that `ours` replaces.
    """
    yield from skipped_overrides(theirs, ours, method)

    stock = stock_ancestor(ours)
    our_names = {name for name in dir(ours) if not (hasattr(stock, name) or name.startswith("__"))}
    for cls in theirs.__mro__:
        if cls in ours.__mro__:
            continue
        if method in vars(cls) and is_from_praxis(cls):
            yield Refusal(f"{cls.__name__} overrides {method}", "no fused kernel has its maths")
        their_names = {*vars(cls), *inspect.get_annotations(cls)}
        for name in sorted(our_names & their_names):
            yield Refusal(
                f"{cls.__name__} has a {name} of its own, as a fused layer does", "rename it"
            )


def _comes_after(cls: type, ours: type, theirs: type) -> bool:
    """Returns whether `cls` comes after `ours` in the method resolution order of `theirs`."""
    return theirs.__mro__.index(cls) > theirs.__mro__.index(ours)
