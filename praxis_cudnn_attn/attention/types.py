"""One attention call: its arrays, and the static facts by which a backend is chosen.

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

# Each of these four also stands for its gradient. The queries of a mixed batch have one row.
type Queries = Float[Array, "#B T N H"]
type Keys = Real[Array, "rows length K H"]  # B rows of S keys, or else pages
type Values = Real[Array, "rows length K V"]
type Outputs = Float[Array, "B T N V"]
type Bias = Float[Array, "#B #N #T all_keys"]  # on a ring, more keys than the device holds

# The log-sum-exp that a backward pass gets for a query that sees nothing. It is large enough that
# every probability, exp(logit - lse), is 0, and small enough to stay finite when it is rescaled.
EMPTY_ROW_LSE = 1e30

# A cap this large changes no logit under 10²⁶, and dividing by it would underflow float32.
_CAP_WITHOUT_EFFECT = 1e30

# A step of decoding has at most this many queries, and this many keys or more for each.
_FEW_QUERIES, _KEYS_A_QUERY = 16, 8

# Given an array and a letter for each of its axes, as in "btnh" for `[B,T,N,H]`.
type ByAxes = Callable[[Any, str], Any]
_SHARED_BY_QUERIES, _SHARED_BY_KEYS = "x", "y"
_TABLE_AXES = string.ascii_uppercase  # they need only differ from all other letters


class Operands(NamedTuple):
    query: Queries
    key: Keys
    value: Values  # None in a latent cache
    bias: Bias | None = None
    score_terms: tuple[Term, ...] = ()  # for `Formula.score_function`
    mask_terms: tuple[Term, ...] = ()  # for `Formula.mask_function`
    seeds: UInt32[Array, "B N 2"] | None = None  # a dropout key for each row and head
    cache: Cache = Cache()

    def map(self, function: ByAxes) -> "Operands":
        """Applies `function` to each array that is there."""

        def apply(array: Any, letters: str) -> Any:
            return None if array is None else function(array, letters)

        def to_terms(terms: tuple[Term, ...]) -> tuple[Term, ...]:
            return tuple(None if one is None else function(one, _term_axes(one)) for one in terms)

        rows = self.cache.row_axes
        return Operands(
            query=apply(self.query, "btnh"),
            key=apply(self.key, f"{rows}kh"),
            value=apply(self.value, f"{rows}kv"),
            bias=apply(self.bias, "bnts"),
            score_terms=to_terms(self.score_terms),
            mask_terms=to_terms(self.mask_terms),
            seeds=apply(self.seeds, "bnw"),
            cache=self.cache.map(function),
        )

    @property
    def differentiable(self) -> "Grads":
        """The operands that get a gradient, and None in the place of any other."""
        floats: Any = (
            one if jnp.issubdtype(one.dtype, jnp.floating) else None for one in self.score_terms
        )
        return Grads(self.query, self.key, self.value, self.bias, tuple(floats))

    @property
    def lengths(self) -> tuple[int, int]:
        """T and S."""
        return self.extent[1:]

    @property
    def extent(self) -> tuple[int, int, int]:
        """B, T and S."""
        return self.cache.sizes(self.query, self.key)

    @property
    def kv_heads(self) -> int:
        """How many key heads the queries read."""
        return self.cache.head_count or self.key.shape[2]

    @property
    def value_size(self) -> int:
        return self.cache.value_size or self.value.shape[3]

    def map_rows(self, function: Callable[[Array], Array]) -> "Operands":
        """Applies `function` to the queries, keys and values."""
        query, key, value = jax.tree.map(function, (self.query, self.key, self.value))
        return self._replace(query=query, key=key, value=value)

    def reseeded(self, first_query: Array | int, first_key: Array | int) -> "Operands":
        """For a part of the call that starts here, and must not repeat another part's dropout."""
        if self.seeds is None:
            return self
        corner = jnp.stack([first_query, first_key]).astype(self.seeds.dtype)
        return self._replace(seeds=self.seeds + corner[None, None])

    def as_plain_rows(self) -> "Operands":
        """With copies of the keys and values, out of whatever cache they were in."""
        key, value = self.cache.plain(self.key, self.value, self.query.dtype)
        return self._replace(
            key=key, value=value, cache=Cache(query_starts=self.cache.query_starts)
        )

    def without_keys(self, unseen: Bool[Array, "#B #N S"]) -> "Operands":
        """Zeroes the keys and values that no query sees.

        A weight of 0 does not cancel an infinity or a NaN, and a bias does not hide a huge key.
        """
        hidden = by_key_head(unseen, self.key.shape[2]).swapaxes(1, 2)[..., None]
        key, value = (jnp.where(hidden, 0, rows) for rows in (self.key, self.value))
        return self._replace(key=key, value=value)


def by_key_head(unseen: Bool[Array, "#B #N S"], kv_heads: int) -> Bool[Array, "#B #K S"]:
    """True where it is so for all of the query heads that share a key head."""
    batch, heads, kv_len = unseen.shape
    return unseen if heads == 1 else unseen.reshape(batch, kv_heads, -1, kv_len).all(axis=2)


def _term_axes(term: Term) -> str:
    """A term is `[B,N,T,S,…]`. Axes of size 1, and those of its table, are never cut."""
    _, _, q_len, kv_len, *table = term.shape
    queries = _SHARED_BY_QUERIES if q_len == 1 else "t"
    keys = _SHARED_BY_KEYS if kv_len == 1 else "s"
    return f"bn{queries}{keys}{_TABLE_AXES[: len(table)]}"


Grads = Operands  # each has the shape and dtype of its operand


class LogSumExp(NamedTuple):
    """The log of each query's softmax denominator, in two parts that add up to it.

    In one float32 number, a logit of 10⁹ would leave nothing of the rest, and a backward pass
    would rebuild probabilities that do not sum to 1.
    """

    peak: Float32[Array, "B N T"]  # no logit is larger. Minus infinity if the query sees nothing
    rest: Float32[Array, "B N T"]

    @classmethod
    def of(cls, whole: Array) -> "LogSumExp":
        """For a library that gives only the sum."""
        return cls(whole, jnp.zeros_like(whole))

    @property
    def whole(self) -> Array:
        return self.peak + self.rest

    @property
    def is_empty(self) -> Bool[Array, "B N T"]:
        return self.peak < jnp.finfo(self.peak.dtype).min  # `isneginf` would trip `jax_debug_infs`

    def only(self, queries: Array, fill: float) -> "LogSumExp":
        """It is `fill` for the queries for which `queries` is False."""
        return LogSumExp(jnp.where(queries, self.peak, fill), jnp.where(queries, self.rest, 0))


class Result(NamedTuple):
    """What a forward pass gives. A query that sees nothing has `out` 0."""

    out: Outputs
    lse: LogSumExp

    def map(self, function: ByAxes) -> "Result":
        return Result(
            function(self.out, "btnv"), LogSumExp(*(function(one, "bnt") for one in self.lse))
        )

    def saved(self, d_out: Outputs) -> "Saved":
        return Saved(self.out, self.lse.only(~jnp.isneginf(self.lse.peak), EMPTY_ROW_LSE), d_out)


class Saved(NamedTuple):
    """What a backward pass starts from: the forward pass's result, and the output's gradient."""

    out: Outputs
    lse: LogSumExp  # EMPTY_ROW_LSE for a query that sees nothing
    d_out: Outputs

    def map(self, function: ByAxes) -> "Saved":
        return Saved(*Result(self.out, self.lse).map(function), function(self.d_out, "btnv"))


@dataclasses.dataclass(frozen=True)
class Formula:
    """`softmax(cap(score_function(scale · QKᵀ + bias)))`, and the dropout that follows it."""

    scale: float = 1.0
    logit_cap: float | None = None
    dropout_rate: float = 0.0
    shares_dropout: bool = False  # whether all rows and heads drop the same probabilities
    has_extra_logit: bool = False
    returns_lse: bool = False
    returns_max_logit: bool = False
    score_function: Pairwise | None = None
    mask_function: Pairwise | None = None  # it applies together with the mask

    def __post_init__(self) -> None:
        for name in ("scale", "logit_cap"):
            check_finite(name, getattr(self, name))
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
    def of(cls, scale: Any, logit_cap: Any, dropout_rate: Any, **flags: Any) -> "Formula":
        """Takes any spelling of a number, and writes a cap that has no effect as None."""
        for name, number in (("logit_cap", logit_cap), ("dropout_rate", dropout_rate)):
            if isinstance(number, jax.core.Tracer):
                raise TypeError(f"Expected {name} to be known when tracing. Pass a Python number.")
        cap = float(logit_cap or 0)
        check_finite("logit_cap", cap)
        has_effect = cap != 0 and cap < _CAP_WITHOUT_EFFECT
        return cls(float(scale), cap if has_effect else None, float(dropout_rate), **flags)


def check_finite(name: str, number: float | None) -> None:
    if number is not None and not abs(number) <= float(jnp.finfo(jnp.float32).max):
        raise ValueError(
            f"Expected {name} to be finite in float32, got {number}. Leave it out for the default."
        )


@dataclasses.dataclass(frozen=True)
class Problem:
    """All that is known about a call when it is traced. Sizes are those of one device's share."""

    target: Target
    batch: int
    q_len: int
    kv_len: int
    heads: int
    kv_heads: int
    head_dim: int
    dtype: jnp.dtype
    mask: Mask  # holds shapes in the place of arrays
    has_bias: bool = False  # as an array
    formula: Formula = dataclasses.field(default_factory=Formula)
    options: Options = dataclasses.field(default_factory=Options)
    sequence_is_sharded: bool = False
    on_ring: bool = False  # whether the keys arrive a share at a time
    value_dim: int | None = None  # if it is not `head_dim`
    # Whether the score function only adds a bias that is smaller than T×S, such as one by distance.
    has_compact_bias: bool = False
    known_offset: int | None = None  # `mask.q_offset`, if it is one number and known when tracing
    precision: str | None = None  # JAX's matmul precision
    page_size: int = 0  # 0 unless the keys and values are in pages
    serving: Serving = dataclasses.field(default_factory=Serving)
    cache_dtypes: tuple[Any, Any] | None = None  # of keys and values that are read where they lie
    bias_dtype: Any = None
    preferred_slots: int | None = None  # for each row, if `auto` wants fewer than cuDNN's usual

    @property
    def is_decoding(self) -> bool:
        """Whether a few queries meet many keys, so that reading the keys is nearly all the work."""
        if self.serving.is_mixed:  # its few queries may not be those of one row
            return False
        if self.sequence_is_sharded or any(map(jax.export.is_symbolic_dim, self.lengths)):
            return False
        return self.q_len == 1 or self.q_len <= min(_FEW_QUERIES, self.kv_len // _KEYS_A_QUERY)

    @property
    def has_cache(self) -> bool:
        """Whether the keys and values are a cache, which nothing should copy or read whole."""
        return self.is_decoding or self.is_served

    @property
    def is_served(self) -> bool:
        """Whether its `Cache` is anything but plain rows. It then has no backward pass."""
        return self.page_size > 0 or any(self.serving)

    @property
    def lengths(self) -> tuple[int, int]:
        return self.q_len, self.kv_len

    @property
    def left_window(self) -> int | None:
        return self.mask.window[0] if self.mask.window else None

    @property
    def value_size(self) -> int:
        return self.value_dim or self.head_dim

    def resized(self, **sizes: int) -> "Problem":
        """The problem with other sizes, in its mask too."""
        problem = dataclasses.replace(self, **sizes)  # type: ignore[arg-type]
        by_letter = {"b": problem.batch, "t": problem.q_len, "s": problem.kv_len}

        def shape(array: Any, axes: str) -> jax.ShapeDtypeStruct:
            heads = problem.heads if axes == "bnts" and array.shape[1] > 1 else 1
            return jax.ShapeDtypeStruct([by_letter.get(axis, heads) for axis in axes], array.dtype)

        return dataclasses.replace(problem, mask=map_arrays(problem.mask, shape))


# What a refusal is about. With "choice" the backend would be exact, and `auto` prefers another.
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

    `remedy` speaks to a caller of the plain function. Other callers have words of their own for
    the same settings, which they look up by `about`. It never suggests `auto`, which the caller
    may be using already: `BackendError` adds that.
    """

    reason: str
    remedy: str | None = None
    changes_maths: bool = False  # whether the remedy changes what the model computes
    about: Topic | None = None

    def __str__(self) -> str:
        if self.remedy is None:
            return self.reason
        warning = " (this changes the model's maths)" if self.changes_maths else ""
        return f"{self.reason}; {self.remedy}{warning}"
