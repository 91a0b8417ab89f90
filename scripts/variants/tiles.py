"""Compares the tiles that the Triton kernel visits with those that a variant's definition needs."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from praxis_cudnn_attn import testing
from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.backends.triton import schedule
from praxis_cudnn_attn.attention.backends.triton.backend import TritonKernel
from praxis_cudnn_attn.attention.backends.triton.call import Call
from praxis_cudnn_attn.attention.backends.triton.schedule import Cells
from praxis_cudnn_attn.attention.inputs import Inputs
from praxis_cudnn_attn.attention.kernels import axis_slicer
from praxis_cudnn_attn.attention.masks.analysis import analyse
from praxis_cudnn_attn.attention.options import Options
from praxis_cudnn_attn.attention.plan import AttentionPlan
from praxis_cudnn_attn.attention.selection import Caller
from praxis_cudnn_attn.attention.tuning.file import Tilings
from praxis_cudnn_attn.attention.types import Formula, Operands
from scripts.variants.cases import Case, Shape


class Count(NamedTuple):
    """How many tiles a program has and visits, and how many it gets wrong in either way."""

    tiles: int
    visited: int
    empty_but_visited: int
    needed_but_skipped: int


def count(case: Case, shape: Shape, *, interpreted: bool) -> dict[str, Count]:
    """Counts each program's tiles, with H100's tilings and one key head of 128 in bfloat16.

    Unless `interpreted`, XLA stands in for the `classify` program, which would take Triton's
    interpreter too long on long rows. The schedule that follows is the kernel's own.
    """
    with testing.emulated_cudnn():
        kernel, operands = _kernel(case, shape)
        call = kernel.call(operands)
        if kernel.problem.formula.mask_function and not interpreted:
            call.cells = _cells_by_xla(call)
        cells = call.cells
    counts = {}
    for name in Tilings._fields:
        spec = kernel.main_spec(call, name)
        visited = np.asarray(schedule.visited_tiles(kernel.mask, kernel.analysis, spec, cells))[
            0, 0
        ]
        visited = visited.T if spec.by_keys else visited
        needed = _needed(case, shape, spec.q_tile // spec.stacked, spec.kv_tile)
        counts[name] = Count(
            tiles=needed.size,
            visited=int(visited.sum()),
            empty_but_visited=int((visited & ~needed).sum()),
            needed_but_skipped=int((needed & ~visited).sum()),
        )
    return counts


def _kernel(case: Case, shape: Shape) -> tuple[TritonKernel, Operands]:
    """Returns the Triton kernel that the case gets, and operands of zeros for it."""
    query = jnp.zeros((1, case.q_len, shape.heads, 128), jnp.bfloat16)
    key = jnp.zeros((1, shape.length, 1, 128), jnp.bfloat16)
    options = case.options(*map(jnp.asarray, case.arrays))
    plan = AttentionPlan.create(
        Inputs(query, key, key),
        masks.with_arrays(options["mask"]),
        Formula(scale=1.0),
        Options(backend="triton"),
        sharding=None,
        caller=Caller(),
        score_mod=options.get("score_mod"),
    )
    route = plan.choice.route
    operands = Operands(query, key, key, score_terms=plan.score_terms, mask_terms=plan.mask_terms)
    assert route.tuned.tilings is not None
    analysis = analyse(plan.mask, operands.extent)
    return TritonKernel(route.problem, plan.mask, analysis, route.tuned.tilings), operands


def _cells_by_xla(call: Call) -> Cells:
    """Classifies the tiles a strip at a time, from the function and terms that the kernel gets."""
    spec = call.spec_for_classifying
    function = call.problem.formula.mask_function
    assert function is not None

    def strip(start: jax.Array) -> jax.Array:
        spans: Any = {"t": (start, spec.own), "s": (0, spec.kv_len)}
        terms = call.operands.map(axis_slicer(spans)).mask_terms
        fields = masks.tile(call.mask, *spans["t"], *spans["s"]).to_dense(spec.own, spec.kv_len)
        seen = jnp.broadcast_to(function.allowed(terms) & fields, (1, 1, spec.own, spec.kv_len))
        counts = seen.reshape(spec.own, -1, spec.step).sum(axis=(0, 2))
        # 0 for an empty tile, 1 for an edge tile, and 2 for a full one.
        return (counts > 0).astype(jnp.int8) + (counts == spec.own * spec.step)

    kinds = jax.lax.map(strip, jnp.arange(0, spec.q_len, spec.own))
    return Cells(kinds[None, None], spec.own, spec.step)


def _needed(case: Case, shape: Shape, queries: int, keys: int) -> Any:
    """Returns whether the definition allows any logit in each tile of `queries` × `keys`."""
    strips = (range(start, start + queries) for start in range(0, case.q_len, queries))
    seen = (case.allowed(0, strip, shape.length).any(axis=0) for strip in strips)
    return np.stack([by_key.reshape(-1, keys).any(axis=1) for by_key in seen])
