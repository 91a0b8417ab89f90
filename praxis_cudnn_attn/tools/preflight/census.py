"""Watches a model being traced, and reports what each attention layer runs on."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

from flax import linen as nn

from praxis_cudnn_attn.attention import selection
from praxis_cudnn_attn.attention.common import log
from praxis_cudnn_attn.attention.selection import Choice
from praxis_cudnn_attn.attention.types import Refusal
from praxis_cudnn_attn.layers import conversion, linearity, steps
from praxis_cudnn_attn.layers.base import FusedAttention
from praxis_cudnn_attn.tools import logs


@dataclasses.dataclass(frozen=True)
class Obstacle:
    """A reason why a layer did not get a backend, with its remedy."""

    backend: str
    reason: str
    remedy: str
    changes_maths: bool
    by_choice: bool = False  # the backend would be exact, and `auto` prefers another

    @classmethod
    def from_refusal(cls, backend: str, refusal: Refusal) -> "Obstacle":
        """Puts a backend's refusal in the form in which it is reported."""
        return cls(
            backend=backend,
            reason=refusal.reason,
            remedy=refusal.remedy or "no setting changes that",
            changes_maths=refusal.changes_maths,
            by_choice=refusal.about == "choice",
        )


@dataclasses.dataclass(frozen=True)
class Layers:
    """Attention layers that are alike in all but their place in the model."""

    paths: tuple[str, ...]  # a repeated or pipelined block has one path for all of its copies
    layer_class: str
    backend: str
    form: str  # in which the mask reaches the backend
    shape: str  # of one device's share
    route: str  # how the call is spread across devices
    declined: tuple[Obstacle, ...]
    drops_the_mask: bool = False  # as Praxis's own GPU kernels do


@dataclasses.dataclass
class Census:
    """What has been seen of a model's attention. It is filled in while the model is traced.

    Attributes:
      choices: Each call's choice of backend, by the name of its caller.
      classes: The class of each attention layer that was called, by its path.
      warnings: All else that the package would have logged.
      not_linear: The reasons why memory is not linear in length.
      stepping: The class of each layer that took a decoding step of one token, by its path.
    """

    choices: dict[str, Choice]
    classes: dict[str, type]
    warnings: list[str]
    not_linear: list[linearity.NotLinear]
    stepping: dict[str, type]

    def layers(self) -> tuple[Layers, ...]:
        """Describes all calls but the steps of one token, with like layers grouped."""
        callers = [name for name in self.classes | self.choices if steps.ONE_TOKEN not in name]
        return _group({caller: self._describe(caller) for caller in callers})

    def steps(self) -> tuple[Layers, ...]:
        """Describes the steps of one token, with like layers grouped."""
        callers = [name for name in self.choices if steps.ONE_TOKEN in name]
        paths_with_a_choice = set(map(_path, callers))
        callers += [path for path in self.stepping if path not in paths_with_a_choice]
        return _group({caller: self._describe(caller, is_step=True) for caller in callers})

    def _describe(self, caller: str, *, is_step: bool = False) -> Layers:
        layer_class = (self.classes | self.stepping).get(_path(caller))
        # A step that made no choice is listed by its path, which may also name a prefill's choice.
        if caller in self.choices and is_step == (steps.ONE_TOKEN in caller):
            return _describe_choice(layer_class, self.choices[caller])
        assert layer_class is not None
        return _describe_stock_layer(layer_class)


def _path(caller: str) -> str:
    """Returns the layer's path from a caller's name, without a step's remark in brackets."""
    return caller.partition(" (")[0]


def _group(by_caller: dict[str, Layers]) -> tuple[Layers, ...]:
    """Merges the descriptions that are equal, and fills in their paths."""
    groups: dict[Layers, list[str]] = {}
    for caller, description in by_caller.items():
        groups.setdefault(description, []).append(_path(caller))
    return tuple(dataclasses.replace(key, paths=tuple(paths)) for key, paths in groups.items())


@contextlib.contextmanager
def recording() -> Iterator[Census]:
    """Yields a census of the attention that is traced inside the block, and holds back its log.

    Reading the config alone would mislead, since it holds templates that no layer is built from.
    """
    classes: dict[str, type] = {}
    stepping: dict[str, type] = {}

    def record_layer(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        if context.method_name == "__call__" and conversion.is_attention(type(layer)):
            classes["/".join(layer.path)] = type(layer)
        if context.method_name == "extend_step" and conversion.is_attention(type(layer)):
            query = args[0] if args else kwargs["query_vec"]
            if query.ndim == 2:
                stepping["/".join(layer.path)] = type(layer)
        return method(*args, **kwargs)

    log.forget()
    with (
        logs.collecting(log.NAME, logging.WARNING) as warnings,
        selection.recording() as choices,
        linearity.recording() as not_linear,
        nn.intercept_methods(record_layer),
    ):
        yield Census(choices, classes, warnings, not_linear, stepping)


def _describe_choice(layer_class: type | None, choice: Choice) -> Layers:
    """Describes a call that chose a backend. `layer_class` is None for the plain function."""
    problem = choice.problem
    heads = str(problem.heads)
    if problem.kv_heads != problem.heads:
        heads += f"/{problem.kv_heads}"
    shape = (
        f"B={problem.batch} T={problem.q_len} S={problem.kv_len} N={heads} H={problem.head_dim} "
        f"{problem.dtype}"
    )
    obstacles = [Obstacle.from_refusal(backend, refusal) for backend, refusal in choice.declined]
    return Layers(
        paths=(),
        layer_class=layer_class.__name__ if layer_class else "dot_product_attention",
        backend=choice.expected_backend,
        form=choice.form,
        shape=shape,
        route=choice.across_devices,
        declined=tuple(obstacles),
    )


def _describe_stock_layer(layer_class: type) -> Layers:
    """Describes a layer that ran without choosing a backend, with the reasons for that."""
    name = conversion.name_of(layer_class)
    if issubclass(layer_class, FusedAttention):
        refusals = [Refusal(f"{name} bypasses the fused call", "call super() from its override")]
    else:
        refusals = conversion.why_it_stays_stock(layer_class)
    if not refusals:
        refusals = [Refusal(f"{name} was left stock", "call fuse_attention last")]
    drops_the_mask = conversion.drops_the_mask(layer_class)
    return Layers(
        paths=(),
        layer_class=name,
        backend="stock",
        form="none: Praxis's own kernel is not given it" if drops_the_mask else "the class's own",
        shape="",
        route="",
        declined=tuple(Obstacle.from_refusal("fused", refusal) for refusal in refusals),
        drops_the_mask=drops_the_mask,
    )
