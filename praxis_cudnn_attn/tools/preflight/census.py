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
    backend: str
    reason: str
    remedy: str
    changes_maths: bool
    by_choice: bool = False  # the backend would be exact, and `auto` prefers another

    @classmethod
    def of(cls, backend: str, refusal: Refusal) -> "Obstacle":
        remedy, by_choice = refusal.remedy or "no setting changes that", refusal.about == "choice"
        return cls(backend, refusal.reason, remedy, refusal.changes_maths, by_choice)


@dataclasses.dataclass(frozen=True)
class Layers:
    """Attention layers that are alike in all but their place in the model."""

    paths: tuple[str, ...]  # a repeated or pipelined block has one path for all of its copies
    layer_class: str
    backend: str
    form: str
    shape: str  # of one device's share
    route: str
    declined: tuple[Obstacle, ...]
    drops_the_mask: bool = False  # as Praxis's own GPU kernels do


@dataclasses.dataclass
class Census:
    choices: dict[str, Choice]
    classes: dict[str, type]
    warnings: list[str]  # all else that the package would have logged
    not_linear: list[linearity.NotLinear]
    stepping: dict[str, type]  # the layers that took a decoding step of one token

    def layers(self) -> tuple[Layers, ...]:
        """All calls but the steps of one token."""
        names = (name for name in self.classes | self.choices if steps.ONE_TOKEN not in name)
        return _grouped({name: self._described(name) for name in names})

    def steps(self) -> tuple[Layers, ...]:
        names = [name for name in self.choices if steps.ONE_TOKEN in name]
        planned = set(map(_path, names))
        names += [path for path in self.stepping if path not in planned]
        return _grouped({name: self._described(name, is_step=True) for name in names})

    def _described(self, name: str, *, is_step: bool = False) -> Layers:
        kind = (self.classes | self.stepping).get(_path(name))
        if name in self.choices and is_step == (steps.ONE_TOKEN in name):
            return _fused(kind, self.choices[name])
        assert kind is not None
        return _left_stock(kind)


def _path(caller: str) -> str:
    """A step's name is its layer's path, and then a remark in brackets."""
    return caller.partition(" (")[0]


def _grouped(by_caller: dict[str, Layers]) -> tuple[Layers, ...]:
    groups: dict[Layers, list[str]] = {}
    for name, described in by_caller.items():
        groups.setdefault(described, []).append(_path(name))
    return tuple(dataclasses.replace(key, paths=tuple(paths)) for key, paths in groups.items())


@contextlib.contextmanager
def taking() -> Iterator[Census]:
    # Templates alone would mislead: configs hold some that no layer is built from.
    classes: dict[str, type] = {}
    stepping: dict[str, type] = {}

    def notice(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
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
        nn.intercept_methods(notice),
    ):
        yield Census(choices, classes, warnings, not_linear, stepping)


def _fused(kind: type | None, choice: Choice) -> Layers:
    p = choice.problem
    heads = f"{p.heads}" if p.heads == p.kv_heads else f"{p.heads}/{p.kv_heads}"
    shape = f"B={p.batch} T={p.q_len} S={p.kv_len} N={heads} H={p.head_dim} {p.dtype}"
    declined = tuple(Obstacle.of(*one) for one in choice.declined)
    name = kind.__name__ if kind else "dot_product_attention"
    return Layers(
        (), name, choice.expected_backend, choice.form, shape, choice.across_devices, declined
    )


def _left_stock(kind: type) -> Layers:
    name = conversion.name_of(kind)
    if issubclass(kind, FusedAttention):
        reasons = [Refusal(f"{name} bypasses the fused call", "call super() from its override")]
    else:
        reasons = conversion.why_it_stays_stock(kind)
    refusals = reasons or [Refusal(f"{name} was left stock", "call fuse_attention last")]
    obstacles = tuple(Obstacle.of("fused", refusal) for refusal in refusals)
    drops_the_mask = conversion.drops_the_mask(kind)
    form = "none: Praxis's own kernel is not given it" if drops_the_mask else "the class's own"
    return Layers((), name, "stock", form, "", "", obstacles, drops_the_mask)
