"""Lets Praxis's attention run after a fused layer's, without running a user's methods again."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple


class _Call(NamedTuple):
    """One recorded call of a layer's method."""

    layer: Any
    method: str
    args: tuple[Any, ...]
    result: Any


class Replay:
    """A record of the steps that a fused layer shares with Praxis, such as scaling the queries."""

    def __init__(self) -> None:
        self._calls: list[_Call] = []

    def record(self, layer: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        """Calls a layer's method by name, and returns the result, which it also remembers."""
        result = getattr(layer, method)(*args, **kwargs)
        self._calls.append(_Call(layer, method, args, result))
        return result

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        """Makes the recorded methods return their recorded results, inside this context.

        Each result answers one call whose positional arguments are the very same objects. Any other
        call runs the real method.
        """
        calls_by_method = {(id(call.layer), call.method): call for call in self._calls}
        with contextlib.ExitStack() as stack:
            for call in calls_by_method.values():
                real_method = getattr(call.layer, call.method)
                answer = functools.partial(self._answer, real_method, call.layer, call.method)
                stack.enter_context(shadowing_attribute(call.layer, call.method, answer))
            yield

    def _answer(
        self, real_method: Callable[..., Any], layer: Any, method: str, *args: Any, **kwargs: Any
    ) -> Any:
        """Returns and forgets the recorded result of this call, or else runs the real method."""
        for index, call in enumerate(self._calls):
            same_method = call.layer is layer and call.method == method
            same_args = len(call.args) == len(args) and all(map(operator.is_, call.args, args))
            if same_method and same_args:
                return self._calls.pop(index).result
        return real_method(*args, **kwargs)


@contextlib.contextmanager
def shadowing_attribute(layer: Any, name: str, value: Any) -> Iterator[None]:
    """Gives one layer another value for an attribute, inside this context.

    It writes to the instance's dictionary, since Flax forbids `setattr`.
    """
    attributes = vars(layer)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)
