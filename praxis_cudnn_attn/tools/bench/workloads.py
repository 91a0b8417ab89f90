"""The named workloads: `scope-pattern-tokens`, with `-xN` for one on N devices.

With `-tpN`, tensor parallelism divides the heads among them.
"""

import dataclasses
import fnmatch
import itertools
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from numpy.typing import NDArray

from praxis_cudnn_attn.attention.masks import Mask

SCOPES = {
    "forward": "attention alone, forward",
    "kernel": "attention alone, forward and backward",
    "layer": "one Praxis layer with its projections, forward and backward",
    "step": "a training step of a 1.3B model, with Adam",
    "longest": "the longest power of two at which that step fits JAX's default memory limit",
}
PATTERNS = {
    "causal": "one document a row",
    "padded": "causal, and the last quarter or more of each row is padding",
    "web": "causal documents of uneven, log-normal lengths, 430 tokens on average",
    "chat": "the same, 150 tokens on average",
    "code": "the same, 2,700 tokens on average",
    "cappedweb": "web, with Pax's logit cap of 50",
    "float32": "web, in float32",
    "packed": "causal documents of nearly equal lengths, about 1k tokens: tidier than real rows",
    "bias": "web, with a learned relative bias",
    "cross": "packed and bidirectional, with half as many queries as keys",
    "capped": "causal, with Pax's logit cap of 50",
}
# Of the scope "decode": one step on 8 rows of a cache, with 32 query heads and 8 key heads.
CACHES = {
    "full": "one token on a full cache",
    "eight": "eight tokens on a full cache",
    "short": "one token on a cache that holds 512",
    "ragged": "one token on rows that are from a tenth to wholly full",
    "paged": "ragged, in pages of 16",
    "window": "full, with a window of 4k",
    "int8": "full, in int8 with a scale for each token and head",
    "fp8": "full, in FP8 with one scale",
    "mixed": "ragged, with a prompt of 128 in the last row",
    "latent": "full, with one key head of 576 that holds the values, under 128 query heads",
}
_MEAN_DOCUMENT = {"web": 430, "chat": 150, "code": 2700, "float32": 430, "bias": 430}
_LOG_SIGMA = 1.1  # of the documents' lengths
_TOKENS_A_BATCH = 8 * 1024
_PAGE_SIZE, PROMPT = 16, 128


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    scope: str
    pattern: str
    tokens: int
    batch: int = 1
    heads: int = 16
    head_dim: int = 128
    kv_heads: int | None = None  # if not as many as `heads`
    value_size: int | None = None  # of a latent cache
    dtype: DTypeLike = jnp.bfloat16
    logit_cap: float = 0.0
    layers: int = 24
    vocab: int = 32_000
    row_shards: int = 1
    sequence_shards: int = 1
    head_shards: int = 1

    @property
    def devices(self) -> int:
        return self.row_shards * self.sequence_shards * self.head_shards

    @property
    def q_len(self) -> int:
        if self.scope == "decode":
            return {"eight": 8, "mixed": self.batch - 1 + PROMPT}.get(self.pattern, 1)
        return self.tokens // 2 if self.pattern == "cross" else self.tokens

    @property
    def only_causal(self) -> bool:
        return self.pattern in ("causal", "capped")

    def mask(self, q_ids: Array, kv_ids: Array) -> Mask:
        cross = self.pattern == "cross"
        return Mask(causal=not cross, segment_ids=q_ids, kv_segment_ids=kv_ids if cross else None)

    def cache_lengths(self) -> NDArray[np.int32]:
        shares = (
            np.linspace(0.1, 1, self.batch) if self.pattern in ("ragged", "paged", "mixed") else 1
        )
        held = min(512, self.tokens) if self.pattern == "short" else shares * self.tokens
        return np.broadcast_to(held, self.batch).astype(np.int32)

    def cache_mask(self, lengths: Any) -> Mask:
        window = (4095, None) if self.pattern == "window" else None
        return Mask(causal=True, window=window, q_offset=lengths - self.new_tokens())

    def new_tokens(self) -> NDArray[np.int32]:
        """Of each row, in a step of decoding."""
        if self.pattern == "mixed":
            return np.array([1] * (self.batch - 1) + [PROMPT], np.int32)
        return np.full(self.batch, self.q_len, np.int32)

    def step_arguments(self, query: Array, key: Array, value: Array) -> dict[str, Any]:
        """Plain rows, as this workload keeps them. An 8-bit cache rounds them."""
        given: dict[str, Any] = {"query": query, "key": key, "value": value}
        if self.pattern == "paged":  # page i of the pool holds positions from 16i
            given |= {x: given[x].reshape(-1, _PAGE_SIZE, *key.shape[2:]) for x in ("key", "value")}
            given["page_table"] = jnp.arange(len(given["key"])).reshape(self.batch, -1)
        if self.pattern in ("int8", "fp8"):
            dtype = jnp.int8 if self.pattern == "int8" else jnp.float8_e4m3fn
            scale = jnp.full((*key.shape[:3], 1) if self.pattern == "int8" else (), 1 / 16)
            given |= {x: (given[x] * 16).astype(dtype) for x in ("key", "value")}
            given |= {"key_scale": scale, "value_scale": scale}
        if self.pattern == "mixed":
            given |= {
                "query": query[0],
                "query_starts": jnp.cumsum(jnp.array([0, *self.new_tokens()])),
            }
        return given | ({"value": None} if self.pattern == "latent" else {})

    def segment_ids(self, length: int) -> NDArray[np.int32]:
        """`[B,length]`, with 0 for padding. No document ends on a round number."""
        rng, place = np.random.default_rng(0), np.arange(length) / length
        if self.only_causal:
            return np.ones((self.batch, length), np.int32)
        if self.pattern == "padded":
            return (place < rng.uniform(0.5, 0.75, (self.batch, 1))).astype(np.int32)
        if mean := _MEAN_DOCUMENT.get(self.pattern.removeprefix("capped")):
            lengths = rng.lognormal(
                np.log(mean) - _LOG_SIGMA**2 / 2, _LOG_SIGMA, (self.batch, length)
            )
            rows = np.cumsum(np.ceil(lengths), axis=1)  # the row's end cuts its last document
            ids = [np.searchsorted(ends, np.arange(length), side="right") + 1 for ends in rows]
            return np.array(ids, np.int32)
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
                dtype=jnp.float32 if pattern == "float32" else jnp.bfloat16,
                logit_cap=50.0 if pattern.startswith("capped") else 0.0,
            )
    for pattern, tokens in itertools.product(CACHES, lengths):
        name = f"decode-{pattern}-{short(tokens)}"
        sizes: Any = {"heads": 32, "kv_heads": 8}
        if pattern == "latent":
            sizes = {"heads": 128, "kv_heads": 1, "head_dim": 576, "value_size": 512}
        yield Workload(name, "decode", pattern, tokens, batch=8, **sizes)
    yield Workload("cpu-decode-mixed-2k", "decode", "mixed", 2048, 16, 8, 64, 2, dtype=jnp.float32)
    for pattern in ("full", "short"):
        name = f"cpu-decode-{pattern}-32k"
        yield Workload(name, "decode", pattern, 2**15, 2, heads=8, kv_heads=2, dtype=jnp.float32)
    yield Workload(
        "cpu-generate-32k", "generate", "causal", 2**15,
        batch=2, heads=4, head_dim=64, dtype=jnp.float32, layers=2, vocab=256,
    )  # fmt: skip
    step = Workload("step-cappedweb-2k", "step", "cappedweb", 2048, batch=4, logit_cap=50.0)
    yield dataclasses.replace(step, name=f"{step.name}-x8", batch=32, row_shards=8)
    yield dataclasses.replace(step, name=f"{step.name}-tp8", head_shards=8)
    for pattern in ("web", "packed"):
        for n in (2, 4, 8):
            yield Workload(f"layer-{pattern}-32k-x{n}", "layer", pattern, 2**15, sequence_shards=n)
        yield Workload(f"step-{pattern}-8k-x8", "step", pattern, 2**13, batch=8, row_shards=8)
        for n in (1, 8):
            name = f"longest-{pattern}-x{n}"
            yield Workload(name, "longest", pattern, 2**17 * n, sequence_shards=n)
        yield Workload(
            f"step-{pattern}-1M-x64", "step", pattern, 2**20,
            batch=8, row_shards=8, sequence_shards=8,
        )  # fmt: skip
        yield Workload(
            f"cpu-{pattern}-4k", "kernel", pattern, 4096,
            heads=4, head_dim=64, dtype=jnp.float32, logit_cap=50.0,
        )  # fmt: skip


WORKLOADS = {workload.name: workload for workload in _catalogue()}
SETS = {
    "default": "kernel-*-8k,layer-web-8k,layer-web-32k,step-web-2k,step-web-8k",
    "lengths": "layer-web-*k",
    "long": "layer-web-32k*,longest-web-*,step-web-*-x64",
    "decoding": "decode-*-32k",
    "cpu": "cpu-web-*",
    "cpu-decoding": "cpu-decode-*,cpu-generate-*",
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
