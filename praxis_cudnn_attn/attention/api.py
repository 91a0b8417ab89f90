"""Attention as a plain JAX function."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from praxis_cudnn_attn.attention import selection
from praxis_cudnn_attn.attention import vjp as fused
from praxis_cudnn_attn.attention.backends import stock
from praxis_cudnn_attn.attention.kernels import per_row
from praxis_cudnn_attn.attention.masks import mask as masks
from praxis_cudnn_attn.attention.masks.mask import Mask
from praxis_cudnn_attn.attention.parallel import plan as layout
from praxis_cudnn_attn.attention.parallel import ring
from praxis_cudnn_attn.attention.parallel.plan import Layout, ShardingPlan
from praxis_cudnn_attn.attention.selection import Choice
from praxis_cudnn_attn.attention.types import Operands, Problem, Refusal
from praxis_cudnn_attn.simulation import compile_only as devices

_DTYPES = ("bfloat16", "float16", "float32", "float64")


def dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Mask | None = None,
    *,
    scale: float | None = None,
    logit_cap: float | None = None,
    extra_logit: float | None = None,
    zero_fully_masked: bool = False,
    dropout_rate: float = 0.0,
    dropout_key: Array | None = None,
    backend: str = "auto",
    max_segments: int | None = None,
    sharding: NamedSharding | None = None,
) -> Array:
    """`softmax(cap(scale · QKᵀ + bias), where mask) · V`, on a fused backend that is exact for it.

    Args:
      query: `[B,T,N,H]`.
      key: `[B,S,K,H]`, where K divides N.
      value: `[B,S,K,H]`.
      bias: Broadcasts to `[B,N,T,S]`. It gets a gradient.
      mask: Which keys each query sees. By default, all.
      scale: By default, 1/√H.
      logit_cap: Replaces each logit x by `cap · tanh(x / cap)`.
      extra_logit: A logit that joins each softmax's denominator, and has no value.
      zero_fully_masked: Whether a query that sees nothing gives 0. By default it gives the mean
        of all values, as in Praxis.
      dropout_rate: The share of probabilities to drop.
      dropout_key: The random key for dropout.
      backend: "auto", or one of "cudnn", "mosaic", "splash", "blockwise" and "stock", which
        runs or raises a ValueError that gives the reason and the remedy.
      max_segments: A cuDNN call takes this many documents for each row. More take more calls.
      sharding: How `query` lies on a mesh. Needed only to divide a sequence round a ring.

    Returns:
      `[B,T,N,H]`.
    """
    if dropout_rate and dropout_key is None:
        raise ValueError(f"dropout_rate is {dropout_rate}, but there is no dropout_key. Pass one.")
    explicit = jax.typeof(query).sharding
    if explicit.mesh.explicit_axes:
        sharding = sharding or explicit
    call = AttentionPlan.plan(
        Operands(query, key, value, bias),
        Mask() if mask is None else mask,
        scale=scale,
        logit_cap=logit_cap,
        extra_logit=extra_logit,
        dropout_rate=dropout_rate,
        backend=backend,
        max_segments=max_segments,
        placement=sharding,
    )

    def attend(call: AttentionPlan, dropout_key: Array | None) -> Array:
        return call.run(dropout_key, zero_fully_masked=zero_fully_masked)

    if explicit.mesh.explicit_axes:
        with jax.sharding.use_abstract_mesh(explicit.mesh):
            return jax.sharding.auto_axes(attend, out_sharding=explicit)(call, dropout_key)
    return attend(call, dropout_key)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AttentionPlan:
    """A call whose backend has been chosen. The layers look at the choice before they run it."""

    operands: Operands
    mask: Mask
    choice: Choice = dataclasses.field(metadata={"static": True})
    sharding_plan: ShardingPlan | None = dataclasses.field(metadata={"static": True})
    out_dtype: DTypeLike = dataclasses.field(metadata={"static": True})

    @classmethod
    def plan(
        cls,
        operands: Operands,
        mask: Mask,
        *,
        scale: float | None,
        logit_cap: float | None,
        extra_logit: float | None,
        dropout_rate: float,
        backend: str,
        max_segments: int | None,
        placement: NamedSharding | None,
        dtype: DTypeLike | None = None,
        needs_stock: Refusal | None = None,
        where: str = "dot_product_attention",
    ) -> "AttentionPlan":
        operands = _checked(operands)
        # An extra logit of minus infinity adds nothing to the denominator.
        extra_logit = None if extra_logit == -math.inf else extra_logit
        _check_finite(scale=scale, logit_cap=logit_cap, extra_logit=extra_logit)
        _check_settings(logit_cap, dropout_rate)
        check_options(dtype, max_segments)
        (batch, q_len, heads, head_dim), (_, kv_len, kv_heads, _) = (
            operands.query.shape,
            operands.key.shape,
        )
        mask = masks.canonical(mask, batch, heads, q_len, kv_len)
        out_dtype = jnp.result_type(operands.query, operands.key, operands.value)
        problem = Problem(
            devices.current_target(), batch, q_len, kv_len, heads, kv_heads, head_dim,
            dtype=jnp.dtype(out_dtype if dtype is None else dtype),
            mask=jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), mask),
            has_bias=operands.bias is not None,
            scale=1 / math.sqrt(head_dim) if scale is None else float(scale),
            logit_cap=float(logit_cap) if logit_cap else None,
            extra_logit=extra_logit,
            dropout_rate=dropout_rate,
            max_segments=None if max_segments is None else int(max_segments),
        )  # fmt: skip
        if 0 in operands.query.shape + operands.key.shape:
            needs_stock = Refusal("an input is empty", "nothing needs changing")
        sharding_plan = None
        if (
            placement is not None
            and placement.mesh.size > 1
            and backend != "stock"
            and not needs_stock
        ):
            sharding_plan = layout.divide(
                Layout.of(placement), operands.query.shape, operands.key.shape
            )
            problem = _one_device(problem, sharding_plan)
        choice = selection.choose(problem, backend, needs_stock)
        if sharding_plan and choice.backend != "stock":
            choice = dataclasses.replace(choice, route=sharding_plan.route)
        selection.report(choice, where)
        return cls(operands, mask, choice, sharding_plan, out_dtype)

    def run(
        self, dropout_key: Array | None, *, zero_fully_masked: bool, uniform: Array | None = None
    ) -> Array:
        """`uniform` is what a query that sees nothing gives, if not the mean of all values."""
        problem, value = self.choice.problem, self.operands.value
        operands = self.operands.map_rows(lambda rows: rows.astype(problem.dtype))
        if self.mask.kv_padding is not None:
            operands = operands.without_keys(self.mask.kv_padding)
        dropout_key = dropout_key if problem.dropout_rate else None
        if self.choice.backend == "stock":
            out, empty = stock.attend(problem, self.mask, operands, dropout_key)
        else:
            out, empty = fused.attend(
                self.choice, self.sharding_plan, operands, self.mask, dropout_key
            )
        out = out.astype(self.out_dtype)
        # The extra logit takes all of the weight of a query that sees nothing.
        if (
            zero_fully_masked
            or problem.extra_logit is not None
            or masks.sees_itself(self.mask, *operands.lengths)
        ):
            return out
        # The gradient sums over queries, which is too coarse in 16 bits.
        wide = jnp.promote_types(out.dtype, jnp.float32)
        if uniform is None:
            uniform = jnp.mean(value.astype(wide), axis=1, keepdims=True)
        uniform = jnp.repeat(uniform, out.shape[2] // value.shape[2], axis=2)
        return jnp.where(per_row(empty), uniform.astype(wide), out).astype(out.dtype)


def _checked(operands: Operands) -> Operands:
    query, key, value = (jnp.asarray(rows) for rows in operands[:3])
    shapes = f"got query {query.shape}, key {key.shape} and value {value.shape}"
    if not (
        query.ndim == key.ndim == 4
        and key.shape == value.shape
        and query.shape[::3] == key.shape[::3]
    ):
        raise ValueError(f"Expected query [B,T,N,H], and key and value [B,S,K,H]; {shapes}.")
    if query.shape[2] % key.shape[2]:
        raise ValueError(f"Expected the key heads K to divide the query heads N; {shapes}.")
    for name, rows in zip(operands._fields, operands[:4], strict=False):
        if rows is not None and not jnp.issubdtype(rows.dtype, jnp.floating):
            raise ValueError(f"Expected a floating-point {name}, got {rows.dtype}. Cast it.")
    if operands.bias is None:
        return Operands(query, key, value)
    full = query.shape[0], query.shape[2], query.shape[1], key.shape[1]
    shape = (1,) * (4 - operands.bias.ndim) + operands.bias.shape
    if len(shape) > 4 or any(
        size not in (1, wanted) for size, wanted in zip(shape, full, strict=True)
    ):
        raise ValueError(
            f"Expected a bias that broadcasts to [B,N,T,S] = {full}, got {operands.bias.shape}."
        )
    return Operands(query, key, value, jnp.broadcast_to(operands.bias, shape[:2] + full[2:]))


def _check_finite(**settings: float | None) -> None:
    for name, number in settings.items():
        if number is not None and not abs(float(number)) <= float(jnp.finfo(jnp.float32).max):
            raise ValueError(
                f"Expected {name} to be finite in float32, got {number}. Use None for the default."
            )


def _check_settings(logit_cap: float | None, dropout_rate: float) -> None:
    if logit_cap is not None and logit_cap < 0:
        raise ValueError(
            f"Expected a logit_cap that is positive, or 0 or None for none, got {logit_cap}."
        )
    if not 0 <= dropout_rate < 1:
        raise ValueError(f"Expected a dropout rate from 0 up to but not 1, got {dropout_rate}.")


def check_options(attention_dtype: DTypeLike | None, max_segments: int | None) -> None:
    if attention_dtype is not None and jnp.dtype(attention_dtype).name not in _DTYPES:
        raise ValueError(
            f"Expected attention_dtype to be None or one of {', '.join(_DTYPES)}, "
            f"got {jnp.dtype(attention_dtype)}."
        )
    if max_segments is not None and not (max_segments >= 1 and max_segments % 1 == 0):
        raise ValueError(
            f"Expected max_segments to be an integer of at least 1, or None, got {max_segments}."
        )


def _one_device(problem: Problem, sharding_plan: ShardingPlan) -> Problem:
    kernel = sharding_plan.kernel
    head_shards, ring_size = kernel.size(kernel.heads), kernel.size(kernel.sequence)
    mask = problem.mask
    if kernel.sequence and ring.needs_offsets(mask, problem.q_len, problem.kv_len):
        offset: Any = jax.ShapeDtypeStruct((1,), jnp.int32)
        mask = dataclasses.replace(mask, q_offset=offset)
    return dataclasses.replace(
        problem,
        batch=sharding_plan.batch // kernel.size(kernel.batch),
        q_len=problem.q_len // ring_size,
        kv_len=problem.kv_len // ring_size,
        heads=sharding_plan.heads // head_shards,
        kv_heads=sharding_plan.kv_heads // head_shards,
        mask=mask,
        sequence_is_sharded=bool(sharding_plan.given.sequence),
        on_ring=bool(kernel.sequence),
    )
