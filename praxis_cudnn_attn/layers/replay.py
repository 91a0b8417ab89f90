"""Lets Praxis's attention run after a fused layer's, without running a user's methods again."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple


class _Call(NamedTuple):
    layer: Any
    method: str
    args: tuple[Any, ...]
    result: Any


class Replay:
    """Records the steps that a fused layer shares with Praxis, such as scaling the queries."""

    def __init__(self) -> None:
        self._calls: list[_Call] = []

    def record(self, layer: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        result = getattr(layer, method)(*args, **kwargs)
        self._calls.append(_Call(layer, method, args, result))
        return result

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        """Inside, each recorded result answers one call that has the very same arguments."""
        methods = {(id(call.layer), call.method): call for call in self._calls}
        with contextlib.ExitStack() as stack:
            for layer, method, *_ in methods.values():
                answer = functools.partial(self._answer, getattr(layer, method), layer, method)
                stack.enter_context(shadowed(layer, method, answer))
            yield

    def _answer(
        self, run: Callable[..., Any], layer: Any, method: str, *args: Any, **kwargs: Any
    ) -> Any:
        for index, call in enumerate(self._calls):
            same_method = call.layer is layer and call.method == method
            same_args = len(call.args) == len(args) and all(map(operator.is_, call.args, args))
            if same_method and same_args:
                return self._calls.pop(index).result
        return run(*args, **kwargs)


@contextlib.contextmanager
def shadowed(layer: Any, name: str, value: Any) -> Iterator[None]:
    """Gives one layer another value for an attribute, for a while. Flax forbids `setattr`."""
    attributes = vars(layer)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)
