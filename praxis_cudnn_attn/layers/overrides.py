"""Tells users' classes from known ones, and finds the overrides that a kernel would skip."""

import contextlib
import contextvars
import inspect
from collections.abc import Collection, Iterator
from typing import Any

from praxis_cudnn_attn.attention.types import Refusal

_BEFORE_THE_KERNEL = (
    "change the queries and keys in `_dot_atten`, and then call `super()._dot_atten`"
)

# The steps of the stock computation that a kernel replaces, and where such a change can go instead.
_REPLACED = {
    "_atten_logits": f"{_BEFORE_THE_KERNEL}; a bias can be passed on as its `relative_bias`",
    "_atten_context": "change the queries and keys in `_qkv` or `_maybe_rope`",
    "_cap_logits": "set `atten_logit_cap`, if a tanh will do",
    "_log_softmax_with_extra_logit": "set `attention_extra_logit`, if a constant will do",
}


_reached: contextvars.ContextVar[tuple[set[tuple[str, ...]], ...]] = contextvars.ContextVar(
    "reached", default=()
)


def is_from_praxis(class_or_function: Any) -> bool:
    return str(getattr(class_or_function, "__module__", "")).startswith("praxis.")


def is_ours(cls: Any) -> bool:
    """Whether this package wrote the class. Those that `derived` makes hold a user's code."""
    package, _, module = str(getattr(cls, "__module__", "")).rpartition(".")
    return package == __package__ and module != "derived"


def stock_ancestor(cls: type) -> type:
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
    for paths in _reached.get():
        paths.add(layer.path)


def skipped(
    theirs: type, ours: type, method: str, also_replaced: Collection[str] = ()
) -> Iterator[Refusal]:
    """The overrides in `theirs` that `ours`, which replaces `method`, would skip."""
    for cls in theirs.__mro__:
        if cls not in ours.__mro__:
            for name in sorted(vars(cls).keys() & {*_REPLACED, *also_replaced}):
                reason = f"{cls.__name__} overrides {name}, which a fused kernel would skip"
                yield Refusal(reason, _REPLACED.get(name, "call super() from _dot_atten_one_step"))
            if method in vars(cls) and issubclass(theirs, ours) and _comes_after(cls, ours, theirs):
                reason = f"{cls.__name__} overrides {method}, which a fused kernel would skip"
                yield Refusal(reason, f"list it before {ours.__name__} among the bases")


def obstacles(theirs: type, ours: type, method: str) -> Iterator[Refusal]:
    """Why `theirs`, a subclass of a stock class, cannot be given `ours` as a second base."""
    yield from skipped(theirs, ours, method)
    stock = stock_ancestor(ours)
    added = {name for name in dir(ours) if not (hasattr(stock, name) or name.startswith("__"))}
    for cls in theirs.__mro__:
        if cls in ours.__mro__:
            continue
        if method in vars(cls) and is_from_praxis(cls):
            yield Refusal(f"{cls.__name__} overrides {method}", "no fused kernel has its maths")
        for name in sorted(added & {*vars(cls), *inspect.get_annotations(cls)}):
            yield Refusal(
                f"{cls.__name__} has a {name} of its own, as a fused layer does", "rename it"
            )


def _comes_after(cls: type, ours: type, within: type) -> bool:
    return within.__mro__.index(cls) > within.__mro__.index(ours)
