"""Watches a model being traced, and reports what each attention layer runs on."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

from flax import linen as nn

from praxis_cudnn_attn.attention import selection
from praxis_cudnn_attn.attention.log import log_once
from praxis_cudnn_attn.attention.selection import Choice
from praxis_cudnn_attn.attention.types import Refusal
from praxis_cudnn_attn.layers import conversion, linearity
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

    @property
    def first_exact_backend(self) -> str:
        """The backend that `auto` would take, if it took the first that is exact."""
        return next((one.backend for one in self.declined if one.by_choice), self.backend)


@dataclasses.dataclass
class Census:
    choices: dict[str, Choice]
    classes: dict[str, type]
    warnings: list[str]  # all else that the package would have logged
    not_linear: list[linearity.NotLinear]
    stepping: dict[str, type]  # the layers that took a decoding step of one token

    def layers(self) -> tuple[Layers, ...]:
        groups: dict[Layers, list[str]] = {}
        for path in self.classes | self.choices:
            kind = self.classes.get(path)
            choice = self.choices.get(path)
            described = _fused(kind, choice) if choice else _left_stock(self.classes[path])
            groups.setdefault(described, []).append(path)
        return tuple(dataclasses.replace(key, paths=tuple(paths)) for key, paths in groups.items())

    def steps(self) -> Iterator[Layers]:
        for kind in dict.fromkeys(self.stepping.values()):
            paths = tuple(path for path, other in self.stepping.items() if other is kind)
            form = "each token after it: Praxis's own, since one query has no matrix to save"
            yield Layers(paths, kind.__name__, "stock", form, "T=1", "", ())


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

    log_once.cache_clear()
    with (
        logs.collecting("praxis_cudnn_attn", logging.WARNING) as warnings,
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
    name = kind.__name__
    if issubclass(kind, FusedAttention):
        reasons = [Refusal(f"{name} bypasses the fused call", "call super() from its override")]
    else:
        reasons = conversion.why_it_stays_stock(kind)
    refusals = reasons or [Refusal(f"{name} was left stock", "call fuse_attention last")]
    obstacles = tuple(Obstacle.of("fused", refusal) for refusal in refusals)
    return Layers((), name, "stock", "the class's own", "", "", obstacles)
