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
# The mean length of a document, in the patterns whose lengths are log-normal.
_MEAN_DOCUMENT = {"web": 430, "chat": 150, "code": 2700, "float32": 430, "bias": 430}
_LOG_SIGMA = 1.1  # of the documents' lengths
_LENGTHS = tuple(1024 * thousands for thousands in (1, 2, 4, 8, 16, 32))
_TOKENS_A_BATCH = 8 * 1024
_PAGE_SIZE = 16
_PROMPT_TOKENS = 128  # the tokens of the prompt in a mixed batch
EIGHT_BIT_FACTOR = 16  # an 8-bit cache holds the keys and values times this


@dataclasses.dataclass(frozen=True)
class Workload:
    """A computation to measure, with its sizes and its data.

    Attributes:
      scope: How much of a model runs: a key of `SCOPES`, or "decode" or "generate".
      pattern: The kind of data: a key of `PATTERNS`, or of `CACHES` for the scope "decode".
      tokens: The keys in a row.
    """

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
        """The number of devices that it needs."""
        return self.row_shards * self.sequence_shards * self.head_shards

    @property
    def q_len(self) -> int:
        """The queries in a row. For a mixed batch, it is those of all the rows together."""
        if self.scope == "decode":
            return {"eight": 8, "mixed": self.batch - 1 + _PROMPT_TOKENS}.get(self.pattern, 1)
        return self.tokens // 2 if self.pattern == "cross" else self.tokens

    @property
    def only_causal(self) -> bool:
        """Whether each row is one document, with no padding."""
        return self.pattern in ("causal", "capped")

    def mask(self, q_ids: Array, kv_ids: Array) -> Mask:
        """Returns the mask for these segment ids of the queries and the keys."""
        cross = self.pattern == "cross"
        return Mask(causal=not cross, segment_ids=q_ids, kv_segment_ids=kv_ids if cross else None)

    def cache_lengths(self) -> NDArray[np.int32]:
        """Returns how many tokens each row of the cache holds, with the step's new ones."""
        lengths: Any = self.tokens
        if self.pattern == "short":
            lengths = min(512, self.tokens)
        elif self.pattern in ("ragged", "paged", "mixed"):
            lengths = np.linspace(0.1, 1, self.batch) * self.tokens
        return np.broadcast_to(lengths, self.batch).astype(np.int32)

    def cache_mask(self, lengths: Any) -> Mask:
        """Returns the mask of a step of decoding, whose rows end at these lengths."""
        window = (4095, None) if self.pattern == "window" else None
        return Mask(causal=True, window=window, q_offset=lengths - self.new_tokens())

    def new_tokens(self) -> NDArray[np.int32]:
        """Returns how many tokens a step of decoding adds to each row."""
        if self.pattern == "mixed":
            return np.array([1] * (self.batch - 1) + [_PROMPT_TOKENS], np.int32)
        return np.full(self.batch, self.q_len, np.int32)

    def step_arguments(self, query: Array, key: Array, value: Array) -> dict[str, Any]:
        """Turns plain rows into the arguments of `dot_product_attention` for this kind of cache.

        An 8-bit cache rounds the keys and values.
        """
        arguments: dict[str, Any] = {"query": query, "key": key, "value": value}
        if self.pattern == "paged":  # page i of the pool holds positions from 16i
            pool_shape = (-1, _PAGE_SIZE, *key.shape[2:])
            arguments["key"] = key.reshape(pool_shape)
            arguments["value"] = value.reshape(pool_shape)
            arguments["page_table"] = jnp.arange(len(arguments["key"])).reshape(self.batch, -1)
        elif self.pattern in ("int8", "fp8"):
            dtype = jnp.int8 if self.pattern == "int8" else jnp.float8_e4m3fn
            scale_shape = (*key.shape[:3], 1) if self.pattern == "int8" else ()
            scale = jnp.full(scale_shape, 1 / EIGHT_BIT_FACTOR)
            arguments["key"] = (key * EIGHT_BIT_FACTOR).astype(dtype)
            arguments["value"] = (value * EIGHT_BIT_FACTOR).astype(dtype)
            arguments |= {"key_scale": scale, "value_scale": scale}
        elif self.pattern == "mixed":
            arguments["query"] = query[0]
            arguments["query_starts"] = jnp.cumsum(jnp.array([0, *self.new_tokens()]))
        elif self.pattern == "latent":
            arguments["value"] = None
        return arguments

    def segment_ids(self, length: int) -> NDArray[np.int32]:
        """Returns the rows' segment ids, as `[B,length]`, with 0 for padding.

        Documents end at random positions, so that they do not line up with a kernel's tiles.
        """
        if self.only_causal:
            return np.ones((self.batch, length), np.int32)

        rng = np.random.default_rng(0)
        fraction_of_row = np.arange(length) / length
        if self.pattern == "padded":
            padding_starts = rng.uniform(0.5, 0.75, (self.batch, 1))
            return (fraction_of_row < padding_starts).astype(np.int32)

        mean_length = _MEAN_DOCUMENT.get(self.pattern.removeprefix("capped"))
        if mean_length:
            log_mean = np.log(mean_length) - _LOG_SIGMA**2 / 2
            lengths = rng.lognormal(log_mean, _LOG_SIGMA, (self.batch, length))
            ends = np.cumsum(np.ceil(lengths), axis=1)  # the row's end cuts its last document
            ids = [np.searchsorted(row, np.arange(length), side="right") + 1 for row in ends]
            return np.array(ids, np.int32)

        # The other patterns have documents of nearly equal lengths.
        count = min(max(self.tokens // 1024, 8), 32)
        jitter = rng.uniform(-0.3, 0.3, (self.batch, count - 1))
        boundaries = (np.arange(1, count) + jitter) / count
        is_past_boundary = fraction_of_row >= boundaries[..., None]
        return np.sum(is_past_boundary, axis=1, dtype=np.int32) + np.int32(1)


def short_length(tokens: int) -> str:
    """Writes a length as the workloads' names do, such as "8k" or "1M"."""
    return f"{tokens // 2**20}M" if tokens >= 2**20 else f"{tokens // 1024}k"


def _catalogue() -> Iterator[Workload]:
    yield from _training_workloads()
    yield from _decoding_workloads()
    yield from _cpu_decoding_workloads()

    step = Workload("step-cappedweb-2k", "step", "cappedweb", 2048, batch=4, logit_cap=50.0)
    yield dataclasses.replace(step, name=f"{step.name}-x8", batch=32, row_shards=8)
    yield dataclasses.replace(step, name=f"{step.name}-tp8", head_shards=8)
    for pattern in ("web", "packed"):
        yield from _large_workloads(pattern)
        yield Workload(
            f"cpu-{pattern}-4k",
            "kernel",
            pattern,
            tokens=4096,
            heads=4,
            head_dim=64,
            dtype=jnp.float32,
            logit_cap=50.0,
        )


def _training_workloads() -> Iterator[Workload]:
    """Yields each scope on each pattern, at each length, for one device."""
    scopes = [scope for scope in SCOPES if scope != "longest"]
    for scope, pattern, tokens in itertools.product(scopes, PATTERNS, _LENGTHS):
        if (scope, pattern) != ("step", "cross"):
            yield Workload(
                f"{scope}-{pattern}-{short_length(tokens)}",
                scope,
                pattern,
                tokens,
                batch=max(_TOKENS_A_BATCH // tokens, 1),
                dtype=jnp.float32 if pattern == "float32" else jnp.bfloat16,
                logit_cap=50.0 if pattern.startswith("capped") else 0.0,
            )


def _decoding_workloads() -> Iterator[Workload]:
    """Yields a step on each kind of cache, at each length."""
    for pattern, tokens in itertools.product(CACHES, _LENGTHS):
        name = f"decode-{pattern}-{short_length(tokens)}"
        sizes: Any = {"heads": 32, "kv_heads": 8}
        if pattern == "latent":
            sizes = {"heads": 128, "kv_heads": 1, "head_dim": 576, "value_size": 512}
        yield Workload(name, "decode", pattern, tokens, batch=8, **sizes)


def _cpu_decoding_workloads() -> Iterator[Workload]:
    """Yields workloads of decoding that are small enough for a CPU."""
    sizes: Any = {"heads": 8, "kv_heads": 2, "dtype": jnp.float32}
    yield Workload("cpu-decode-mixed-2k", "decode", "mixed", 2048, batch=16, head_dim=64, **sizes)
    for pattern in ("full", "short"):
        yield Workload(f"cpu-decode-{pattern}-32k", "decode", pattern, 2**15, batch=2, **sizes)
    yield Workload(
        "cpu-generate-32k",
        "generate",
        "causal",
        tokens=2**15,
        batch=2,
        heads=4,
        head_dim=64,
        dtype=jnp.float32,
        layers=2,
        vocab=256,
    )


def _large_workloads(pattern: str) -> Iterator[Workload]:
    """Yields the workloads for several devices, and the searches for the longest length."""
    for shards in (2, 4, 8):
        name = f"layer-{pattern}-32k-x{shards}"
        yield Workload(name, "layer", pattern, 2**15, sequence_shards=shards)
    yield Workload(f"step-{pattern}-8k-x8", "step", pattern, 2**13, batch=8, row_shards=8)
    for shards in (1, 8):
        name = f"longest-{pattern}-x{shards}"
        yield Workload(name, "longest", pattern, 2**17 * shards, sequence_shards=shards)
    name = f"step-{pattern}-1M-x64"
    yield Workload(name, "step", pattern, 2**20, batch=8, row_shards=8, sequence_shards=8)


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
    """Returns the workloads for a list of names, shell patterns and sets, with commas between."""
    selected: dict[str, Workload] = {}
    for item in wanted.split(","):
        for pattern in SETS.get(item, item).split(","):
            names = fnmatch.filter(WORKLOADS, pattern)
            if not names:
                raise ValueError(f"No workload or set matches {item!r}. `bench --list` names them.")
            selected |= {name: WORKLOADS[name] for name in names}
    return list(selected.values())
