"""The types that describe one attention call.

`Operands`, `Result` and `Saved` hold the arrays that go into and come out of the two passes.
`Formula` and `Problem` hold the static facts by which a backend is chosen, and a `Refusal` says why
one was not.

Axes are named by letter: B rows, T queries, S keys, N query heads, K key heads, and H for the size
of a head, or V for that of a value. In a shape, `#B` means B or 1.
"""

import dataclasses
import string
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Float32, Real, UInt32

from praxis_cudnn_attn.attention.functions.pairwise import Pairwise, Term
from praxis_cudnn_attn.attention.kv_cache import Cache, Serving
from praxis_cudnn_attn.attention.masks import Mask, map_arrays
from praxis_cudnn_attn.attention.options import Options
from praxis_cudnn_attn.attention.target import Target

# Each of these also stands for its gradient. The queries of a mixed batch have one row.
type Queries = Float[Array, "#B T N H"]
type Keys = Real[Array, "rows length K H"]  # B rows of S keys, or else pages
type Values = Real[Array, "rows length K V"]
type Outputs = Float[Array, "B T N V"]
type Bias = Float[Array, "#B #N #T all_keys"]  # on a ring, more keys than the device holds

# The log-sum-exp that a backward pass gets for a query that sees nothing. It is large enough that
# every probability, exp(logit - lse), is 0, and small enough to stay finite when it is rescaled.
EMPTY_QUERY_LSE = 1e30

# A cap this large changes no logit under 10²⁶, and dividing by it would underflow float32.
_CAP_WITHOUT_EFFECT = 1e30

# A step of decoding has at most this many queries, and at least this many keys for each query.
_MOST_DECODING_QUERIES = 16
_FEWEST_KEYS_A_QUERY = 8

# The function that the `map` methods take. It gets an array and a letter for each of its axes, as
# in "btnh" for `[B,T,N,H]`. So one function can cut, pad or shard every array of a call.
type ByAxes = Callable[[Any, str], Any]

# The letters for a term's other axes. They need only differ from all the letters in use.
_SHARED_BY_QUERIES = "x"
_SHARED_BY_KEYS = "y"
_TABLE_AXES = string.ascii_uppercase


class Operands(NamedTuple):
    """The arrays that a kernel reads, apart from the mask."""

    query: Queries
    key: Keys
    value: Values  # None in a latent cache
    bias: Bias | None = None
    score_terms: tuple[Term, ...] = ()  # for `Formula.score_function`
    mask_terms: tuple[Term, ...] = ()  # for `Formula.mask_function`
    seeds: UInt32[Array, "B N 2"] | None = None  # a dropout key for each row and head
    cache: Cache = Cache()
    # If set, a backward pass uses this and not `Saved.delta`. In `Grads` it is no gradient, but the
    # kernel's own sum of delta. `kernels.Kernel` has the formula.
    delta: Float32[Array, "B N T"] | None = None

    def map(self, function: ByAxes) -> "Operands":
        """Replaces each array that is not None by `function(array, its axis letters)`."""

        def apply(array: Any, letters: str) -> Any:
            return None if array is None else function(array, letters)

        def apply_to_terms(terms: tuple[Term, ...]) -> tuple[Term, ...]:
            return tuple(
                None if term is None else function(term, _term_axes(term)) for term in terms
            )

        row_axes = self.cache.row_axes
        return Operands(
            query=apply(self.query, "btnh"),
            key=apply(self.key, f"{row_axes}kh"),
            value=apply(self.value, f"{row_axes}kv"),
            bias=apply(self.bias, "bnts"),
            score_terms=apply_to_terms(self.score_terms),
            mask_terms=apply_to_terms(self.mask_terms),
            seeds=apply(self.seeds, "bnw"),
            cache=self.cache.map(function),
            delta=apply(self.delta, "bnt"),
        )

    @property
    def differentiable(self) -> "Grads":
        """The operands that get a gradient, in the structure that a backward pass returns."""
        float_terms: Any = tuple(
            term if jnp.issubdtype(term.dtype, jnp.floating) else None for term in self.score_terms
        )
        return Grads(self.query, self.key, self.value, self.bias, float_terms, delta=self.delta)

    @property
    def lengths(self) -> tuple[int, int]:
        """The numbers of queries and of keys in a row: T and S."""
        return self.extent[1:]

    @property
    def extent(self) -> tuple[int, int, int]:
        """The number of rows, and those of queries and of keys in a row: B, T and S."""
        return self.cache.extent(self.query, self.key)

    @property
    def kv_heads(self) -> int:
        """How many key heads the queries read. A device's cache may hold more."""
        return self.cache.head_count or self.key.shape[2]

    @property
    def value_size(self) -> int:
        """V, the size of a value's head."""
        return self.cache.value_size or self.value.shape[3]

    def map_rows(self, function: Callable[[Array], Array]) -> "Operands":
        """Applies `function` to the queries, keys and values."""
        query, key, value = jax.tree.map(function, (self.query, self.key, self.value))
        return self._replace(query=query, key=key, value=value)

    def reseeded(self, first_query: Array | int, first_key: Array | int) -> "Operands":
        """Offsets the dropout seeds, for the part of the call that starts at this query and key.

        A kernel counts positions from its own part's start. With the same seeds, every part would
        drop the same pattern.
        """
        if self.seeds is None:
            return self
        corner = jnp.stack([first_query, first_key]).astype(self.seeds.dtype)
        return self._replace(seeds=self.seeds + corner[None, None])

    def as_plain_rows(self) -> "Operands":
        """Returns the operands with the keys and values as plain rows, copied out of any cache."""
        key, value = self.cache.plain_rows(self.key, self.value, self.query.dtype)
        cache = Cache(query_starts=self.cache.query_starts)
        return self._replace(key=key, value=value, cache=cache)

    def without_keys(self, unseen: Bool[Array, "#B #N S"]) -> "Operands":
        """Zeroes the keys and values that no query sees.

        Masking them is not enough. A weight of 0 does not cancel an infinity or a NaN, and a mask
        that is added as a bias does not hide a huge key.
        """
        hidden = by_key_head(unseen, self.key.shape[2]).swapaxes(1, 2)[..., None]
        key = jnp.where(hidden, 0, self.key)
        value = jnp.where(hidden, 0, self.value)
        return self._replace(key=key, value=value)


def by_key_head(unseen: Bool[Array, "#B #N S"], kv_heads: int) -> Bool[Array, "#B #K S"]:
    """Returns True for each key that is `unseen` by all the query heads that share its head."""
    batch, heads, kv_len = unseen.shape
    if heads == 1:
        return unseen
    return unseen.reshape(batch, kv_heads, -1, kv_len).all(axis=2)


def _term_axes(term: Term) -> str:
    """Returns the axis letters of a term, whose shape is `[B,N,T,S,…]`.

    A T or S of size 1, and the axes of a table, get letters of their own, so that nothing cuts or
    pads them.
    """
    _, _, q_len, kv_len, *table = term.shape
    queries = _SHARED_BY_QUERIES if q_len == 1 else "t"
    keys = _SHARED_BY_KEYS if kv_len == 1 else "s"
    return f"bn{queries}{keys}{_TABLE_AXES[: len(table)]}"


Grads = Operands  # each gradient has the shape and dtype of its operand


class LogSumExp(NamedTuple):
    """The log of each query's softmax denominator, in two parts that add up to it.

    In a single float32 number, a logit of 10⁹ would round the rest away, and a backward pass would
    rebuild probabilities that do not sum to 1.
    """

    peak: Float32[Array, "B N T"]  # no logit is larger. Minus infinity if the query sees nothing
    rest: Float32[Array, "B N T"]

    @classmethod
    def from_total(cls, total: Array) -> "LogSumExp":
        """Wraps a log-sum-exp that is in one part, as a library gives it. Its `rest` is 0."""
        return cls(total, jnp.zeros_like(total))

    @property
    def total(self) -> Array:
        """The log-sum-exp as one number for each query."""
        return self.peak + self.rest

    @property
    def is_empty(self) -> Bool[Array, "B N T"]:
        """True for each query that sees nothing."""
        return self.peak < jnp.finfo(self.peak.dtype).min  # `isneginf` would trip `jax_debug_infs`

    def keep_where(self, queries: Array, fill: float) -> "LogSumExp":
        """Keeps the log-sum-exp where `queries` is True, and makes it `fill` elsewhere."""
        return LogSumExp(jnp.where(queries, self.peak, fill), jnp.where(queries, self.rest, 0))


class Result(NamedTuple):
    """What a forward pass returns.

    A kernel's `out` is 0 for a query that sees nothing, unless `MeanIfEmpty` wraps the kernel.
    """

    out: Outputs
    lse: LogSumExp

    def map(self, function: ByAxes) -> "Result":
        """Replaces each array by `function(array, its axis letters)`."""
        out = function(self.out, "btnv")
        lse = LogSumExp(function(self.lse.peak, "bnt"), function(self.lse.rest, "bnt"))
        return Result(out, lse)

    def for_backward(self, d_out: Outputs) -> "Saved":
        """Returns what a backward pass starts from, given the gradient of the output."""
        sees_a_key = ~self.lse.is_empty
        return Saved(self.out, self.lse.keep_where(sees_a_key, EMPTY_QUERY_LSE), d_out)


class Saved(NamedTuple):
    """What a backward pass starts from: the forward pass's result, and the output's gradient."""

    out: Outputs
    lse: LogSumExp  # EMPTY_QUERY_LSE for a query that sees nothing
    d_out: Outputs

    @property
    def is_empty(self) -> Bool[Array, "B N T"]:
        """True for each query that sees nothing. `lse.is_empty` no longer shows those here."""
        return self.lse.peak == EMPTY_QUERY_LSE

    @property
    def delta(self) -> Float32[Array, "B N T"]:
        """Each query's `d_out·out`, which `Kernel`'s formula for the logits' gradient subtracts."""
        products = self.out.astype(jnp.float32) * self.d_out.astype(jnp.float32)
        return products.sum(axis=-1).swapaxes(1, 2)

    def map(self, function: ByAxes) -> "Saved":
        """Replaces each array by `function(array, its axis letters)`."""
        out, lse = Result(self.out, self.lse).map(function)
        return Saved(out, lse, function(self.d_out, "btnv"))


@dataclasses.dataclass(frozen=True)
class Formula:
    """The maths of a call: `softmax(cap(score_function(scale · QKᵀ + bias)))`, and then dropout.

    Attributes:
      scale: The factor of each product of a query and a key.
      logit_cap: Makes `cap(x) = logit_cap · tanh(x / logit_cap)`. None or 0 means no cap.
      dropout_rate: The share of probabilities to drop.
      shares_dropout: Whether all rows and heads drop the same probabilities.
      has_extra_logit: Whether a logit with no value joins the softmax.
      returns_lse: Whether the caller uses the log-sum-exp, which then gets a gradient.
      returns_max_logit: Whether the caller needs `LogSumExp.peak` to be the largest logit.
      score_function: Changes each score, before the cap.
      mask_function: Hides keys, in addition to those that the mask hides.
    """

    scale: float = 1.0
    logit_cap: float | None = None
    dropout_rate: float = 0.0
    shares_dropout: bool = False
    has_extra_logit: bool = False
    returns_lse: bool = False
    returns_max_logit: bool = False
    score_function: Pairwise | None = None
    mask_function: Pairwise | None = None

    def __post_init__(self) -> None:
        check_finite("scale", self.scale)
        check_finite("logit_cap", self.logit_cap)
        if self.logit_cap is not None and self.logit_cap < 0:
            raise ValueError(
                "Expected a logit_cap that is positive, or 0 or None for none, "
                f"got {self.logit_cap}."
            )
        if not 0 <= self.dropout_rate < 1:
            raise ValueError(
                f"Expected a dropout rate from 0 up to but not 1, got {self.dropout_rate}."
            )

    @classmethod
    def from_arguments(
        cls, scale: Any, logit_cap: Any, dropout_rate: Any, **flags: Any
    ) -> "Formula":
        """Builds a formula from a user's numbers, which may be Python's, NumPy's or JAX's.

        A cap that has no effect becomes None. `flags` are other fields of the formula.
        """
        for name, number in (("logit_cap", logit_cap), ("dropout_rate", dropout_rate)):
            if isinstance(number, jax.core.Tracer):
                raise TypeError(f"Expected {name} to be known when tracing. Pass a Python number.")
        cap = float(logit_cap or 0)
        check_finite("logit_cap", cap)
        has_effect = cap != 0 and cap < _CAP_WITHOUT_EFFECT
        return cls(float(scale), cap if has_effect else None, float(dropout_rate), **flags)


def check_finite(name: str, number: float | None) -> None:
    """Raises unless `number` is None, or is finite in float32."""
    if number is not None and not abs(number) <= float(jnp.finfo(jnp.float32).max):
        raise ValueError(
            f"Expected {name} to be finite in float32, got {number}. Leave it out for the default."
        )


@dataclasses.dataclass(frozen=True)
class Problem:
    """All that is known about a call when it is traced.

    It describes the whole call, until `ShardingPlan.on_one_device` divides its sizes. That leaves
    the shapes in `mask` as they were.

    Attributes:
      target: The device that the call is to run on.
      batch: B, the number of rows.
      q_len: T, the number of queries in a row.
      kv_len: S, the number of keys in a row.
      heads: N, the number of query heads.
      kv_heads: K, the number of key heads.
      head_dim: H, the size of a query's or a key's head.
      dtype: The dtype in which the backend gets the queries.
      mask: The mask, with shapes in the place of its arrays.
      has_bias: Whether the backend gets a bias as a T×S array.
      formula: The maths of the call.
      options: The user's options.
      sequence_is_sharded: Whether the caller's arrays are sharded along the sequence.
      on_ring: Whether the keys go round a ring of devices, and so arrive a share at a time.
      value_dim: V, if it differs from `head_dim`. `value_size` is V in either case.
      has_compact_bias: Whether the score function does nothing but add a bias that is smaller than
        T×S, such as a `DistanceBias`.
      known_offset: `mask.q_offset`, if it is known when tracing and the same for every row.
      precision: JAX's matmul precision.
      page_size: How many keys a page holds, or 0 if the keys and values are not in pages.
      serving: The other static facts about the `Cache`.
      cache_dtypes: The dtypes in which the keys and the values are stored. `Backend.as_received`
        makes it None, unless the backend reads them in place.
      bias_dtype: The dtype of the bias, compact or not, if there is one.
      preferred_slots: The slots for each row, if `auto` wants fewer than cuDNN usually gets.
    """

    target: Target
    batch: int
    q_len: int
    kv_len: int
    heads: int
    kv_heads: int
    head_dim: int
    dtype: jnp.dtype
    mask: Mask
    has_bias: bool = False
    formula: Formula = dataclasses.field(default_factory=Formula)
    options: Options = dataclasses.field(default_factory=Options)
    sequence_is_sharded: bool = False
    on_ring: bool = False
    value_dim: int | None = None
    has_compact_bias: bool = False
    known_offset: int | None = None
    precision: str | None = None
    page_size: int = 0
    serving: Serving = dataclasses.field(default_factory=Serving)
    cache_dtypes: tuple[Any, Any] | None = None
    bias_dtype: Any = None
    preferred_slots: int | None = None

    @property
    def is_decoding(self) -> bool:
        """Whether a few queries meet many keys, so that reading the keys is nearly all the work."""
        if self.serving.is_mixed:  # its `q_len` counts the tokens of all rows
            return False
        if self.sequence_is_sharded or any(map(jax.export.is_symbolic_dim, self.lengths)):
            return False
        most_queries = min(_MOST_DECODING_QUERIES, self.kv_len // _FEWEST_KEYS_A_QUERY)
        return self.q_len == 1 or self.q_len <= most_queries

    @property
    def has_cache(self) -> bool:
        """Whether the keys and values are a cache, which nothing should copy or read whole."""
        return self.is_decoding or self.is_served

    @property
    def is_served(self) -> bool:
        """Whether the call's `Cache` is anything but plain rows. It then has no backward pass."""
        return self.page_size > 0 or any(self.serving)

    @property
    def lengths(self) -> tuple[int, int]:
        """The numbers of queries and of keys in a row: T and S."""
        return self.q_len, self.kv_len

    @property
    def left_window(self) -> int | None:
        """How many keys a query sees before its own position, or None if there is no limit."""
        return self.mask.window[0] if self.mask.window else None

    @property
    def value_size(self) -> int:
        """V, the size of a value's head."""
        return self.value_dim or self.head_dim

    def resized(self, **sizes: int) -> "Problem":
        """Returns the problem with other sizes, and with the shapes in its mask made to match."""
        problem = dataclasses.replace(self, **sizes)  # type: ignore[arg-type]
        by_letter = {"b": problem.batch, "t": problem.q_len, "s": problem.kv_len}

        def resize(array: Any, letters: str) -> jax.ShapeDtypeStruct:
            differs_by_head = letters == "bnts" and array.shape[1] > 1
            heads = problem.heads if differs_by_head else 1
            shape = [by_letter.get(letter, heads) for letter in letters]
            return jax.ShapeDtypeStruct(shape, array.dtype)

        return dataclasses.replace(problem, mask=map_arrays(problem.mask, resize))


# What a refusal is about. "choice" means that the backend would be exact, but `auto` prefers
# another.
type Topic = Literal[
    "device",
    "installation",
    "export",
    "choice",
    "self-check",
    "decoding",
    "functions",
    "dtype",
    "bias",
    "logit_cap",
    "dropout",
    "window",
]


@dataclasses.dataclass(frozen=True)
class Refusal:
    """Why a backend is not used for a call, and what would let it run, if anything would.

    Attributes:
      reason: A clause about the backend, such as "it takes no bias".
      remedy: What to change, in terms of the plain function's arguments. It never suggests `auto`,
        which the caller may be using already: `BackendError` adds that.
      changes_maths: Whether the remedy changes what the model computes.
      about: The topic. A layer has other names for the same settings, so it looks up its own
        wording of the remedy by this.
    """

    reason: str
    remedy: str | None = None
    changes_maths: bool = False
    about: Topic | None = None

    def __str__(self) -> str:
        if self.remedy is None:
            return self.reason
        warning = " (this changes the model's maths)" if self.changes_maths else ""
        return f"{self.reason}; {self.remedy}{warning}"
