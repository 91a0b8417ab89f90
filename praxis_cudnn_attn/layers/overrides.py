"""Whether a subclass's own methods would still run, were its attention fused."""

import inspect
from collections.abc import Collection, Iterator
from types import FunctionType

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


def classes_of_the_user(cls: type) -> list[type]:
    """Those among `cls` and its bases that are neither Praxis's, Flax's nor this package's."""
    known = ("praxis.", "flax.", "fiddle.", f"{__package__}.", "builtins", "abc", "typing")
    return [base for base in cls.__mro__ if not base.__module__.startswith(known)]


def skipped(
    theirs: type, ours: type, hook: str, also_replaced: Collection[str] = ()
) -> Iterator[Refusal]:
    """The overrides in `theirs` that `ours`, which replaces the method `hook`, would skip."""
    for cls in theirs.__mro__:
        if cls not in ours.__mro__:
            for name in sorted(vars(cls).keys() & {*_REPLACED, *also_replaced}):
                reason = f"{cls.__name__} overrides {name}, which a fused kernel would skip"
                yield Refusal(reason, _REPLACED.get(name, "call super() from _dot_atten_one_step"))
            if hook in vars(cls) and issubclass(theirs, ours) and _comes_after(cls, ours, theirs):
                reason = f"{cls.__name__} overrides {hook}, which a fused kernel would skip"
                yield Refusal(reason, f"list it before {ours.__name__} among the bases")


def obstacles(theirs: type, ours: type, hook: str) -> Iterator[Refusal]:
    """Why `theirs`, a subclass of a stock class, cannot be given `ours` as a second base."""
    yield from skipped(theirs, ours, hook)
    stock = next(cls for cls in ours.__mro__ if cls.__module__.startswith("praxis."))
    added = {name for name in dir(ours) if not (hasattr(stock, name) or name.startswith("__"))}
    for cls in theirs.__mro__:
        if cls in ours.__mro__:
            continue
        if hook in vars(cls) and not hands_on(cls, hook):
            reason = f"{cls.__name__} overrides {hook}, and does not call super().{hook}"
            yield Refusal(reason, f"call super().{hook} for the attention itself")
        for name in sorted(added & {*vars(cls), *inspect.get_annotations(cls)}):
            yield Refusal(
                f"{cls.__name__} has a {name} of its own, as a fused layer does", "rename it"
            )


def hands_on(cls: type, method: str) -> bool:
    """Whether this class's own `method` mentions `super()` and the method of the same name."""
    function = inspect.unwrap(vars(cls)[method])
    if not isinstance(function, FunctionType):
        return False
    names, codes = set(), [function.__code__]
    while codes:
        code = codes.pop()
        names |= set(code.co_names)
        codes += filter(inspect.iscode, code.co_consts)
    return {"super", method} <= names


def _comes_after(cls: type, ours: type, within: type) -> bool:
    return within.__mro__.index(cls) > within.__mro__.index(ours)
