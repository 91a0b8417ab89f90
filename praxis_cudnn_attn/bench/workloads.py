"""The named workloads: `scope-pattern-tokens`, with `-xN` for one on N devices."""

import dataclasses
import fnmatch
import itertools
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from numpy.typing import NDArray

SCOPES = {
    "forward": "attention alone, forward",
    "kernel": "attention alone, forward and backward",
    "layer": "one Praxis layer with its projections, forward and backward",
    "step": "a training step of a 1.3B model, with Adam",
    "longest": "the longest power of two at which that step fits 80 GB a device",
}
PATTERNS = {
    "causal": "one document a row",
    "padded": "causal, and the last quarter or more of each row is padding",
    "packed": "causal documents of 1k tokens on average, at least 8 and at most 32 a row",
    "bias": "packed, with a learned relative bias",
    "cross": "packed and bidirectional, with half as many queries as keys",
    "capped": "causal, with Pax's logit cap of 50",
}
_TOKENS_A_BATCH = 8 * 1024


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    scope: str
    pattern: str
    tokens: int
    batch: int = 1
    heads: int = 16
    head_dim: int = 128
    dtype: DTypeLike = jnp.bfloat16
    logit_cap: float = 0.0
    layers: int = 24
    vocab: int = 32_000
    row_shards: int = 1
    sequence_shards: int = 1

    @property
    def devices(self) -> int:
        return self.row_shards * self.sequence_shards

    @property
    def q_len(self) -> int:
        return self.tokens // 2 if self.pattern == "cross" else self.tokens

    @property
    def only_causal(self) -> bool:
        return self.pattern in ("causal", "capped")

    def segment_ids(self, length: int) -> NDArray[np.int32]:
        """`[B,length]`, with 0 for padding. No document ends on a round number."""
        rng, place = np.random.default_rng(0), np.arange(length) / length
        if self.only_causal:
            return np.ones((self.batch, length), np.int32)
        if self.pattern == "padded":
            return (place < rng.uniform(0.5, 0.75, (self.batch, 1))).astype(np.int32)
        count = min(max(self.tokens // 1024, 8), 32)
        ends = (np.arange(1, count) + rng.uniform(-0.3, 0.3, (self.batch, count - 1))) / count
        return np.sum(place >= ends[..., None], axis=1, dtype=np.int32) + np.int32(1)


def short(tokens: int) -> str:
    return f"{tokens // 2**20}M" if tokens >= 2**20 else f"{tokens // 1024}k"


def _catalogue() -> Iterator[Workload]:
    lengths = [1024 << doublings for doublings in range(6)]
    for scope, pattern, tokens in itertools.product(list(SCOPES)[:-1], PATTERNS, lengths):
        if (scope, pattern) != ("step", "cross"):
            yield Workload(
                f"{scope}-{pattern}-{short(tokens)}",
                scope,
                pattern,
                tokens,
                batch=max(_TOKENS_A_BATCH // tokens, 1),
                logit_cap=50.0 if pattern == "capped" else 0.0,
            )
    for n in (2, 4, 8):
        yield Workload(f"layer-packed-32k-x{n}", "layer", "packed", 2**15, sequence_shards=n)
    for n in (1, 8):
        yield Workload(f"longest-packed-x{n}", "longest", "packed", 2**17 * n, sequence_shards=n)
    yield Workload(
        "step-packed-1M-x64", "step", "packed", 2**20, batch=8, row_shards=8, sequence_shards=8
    )
    yield Workload(
        "cpu-packed-4k", "kernel", "packed", 4096,
        heads=4, head_dim=64, dtype=jnp.float32, logit_cap=50.0,
    )  # fmt: skip


WORKLOADS = {workload.name: workload for workload in _catalogue()}
SETS = {
    "default": "kernel-*-8k,layer-packed-8k,layer-packed-32k,step-packed-2k,step-packed-8k",
    "lengths": "layer-packed-*k",
    "long": "layer-packed-32k*,longest-*,*-x64",
    "cpu": "cpu-*",
}


def select(wanted: str) -> list[Workload]:
    """The workloads that a list of names, shell patterns and sets stands for."""
    found: dict[str, Workload] = {}
    for item in wanted.split(","):
        for pattern in SETS.get(item, item).split(","):
            names = fnmatch.filter(WORKLOADS, pattern)
            if not names:
                raise ValueError(f"No workload or set matches {item!r}. `bench --list` names them.")
            found |= {name: WORKLOADS[name] for name in names}
    return list(found.values())
