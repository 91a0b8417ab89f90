"""Compiles one layer's programs and the bare loops for a chip, and counts both."""

import dataclasses
import functools
import importlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from praxis_cudnn_attn import Mask, compile_target, dot_product_attention
from praxis_cudnn_attn.attention import tuning
from praxis_cudnn_attn.attention.backends.triton import launch
from praxis_cudnn_attn.attention.target import current_target
from praxis_cudnn_attn.attention.tuning.file import Tiling
from praxis_cudnn_attn.attention.types import Formula, Problem
from praxis_cudnn_attn.simulation.chips import GPUS
from praxis_cudnn_attn.tools import hlo
from praxis_cudnn_attn.tools.hlo import TritonProgram
from scripts.profile_triton import machine_code
from scripts.profile_triton.machine_code import WARP, Turn

_LENGTH = 8192
_HEADS = 16
_CAP = 50.0
# What a multiprocessor holds, on all three chips.
_REGISTERS = 2**16
_MOST_WARPS = 64


class Case(NamedTuple):
    """Causal attention on a packed row."""

    chip: str
    dtype: str
    head_dim: int
    is_capped: bool = False
    group: int = 1  # query heads for each key head


class Cost(NamedTuple):
    """What a loop over tiles costs for each logit."""

    instructions: float
    products: float  # one product is a multiply-add for each element of a head
    loaded_bytes: float
    spills: bool


@dataclasses.dataclass(frozen=True)
class Profile:
    """One of the kernel's programs, with the costs of its loops over full and over edge tiles."""

    program: TritonProgram
    tiling: Tiling
    fitting: int  # how many programs a multiprocessor has room for
    full: Cost
    edge: Cost


def of_the_kernel(case: Case) -> Iterator[Profile]:
    """Yields the profile of the forward program, and then of those for the gradients."""
    cap = _CAP if case.is_capped else None

    def both_passes(rows: list[Array], ids: Array) -> Any:
        options: Any = {"mask": Mask(causal=True, segment_ids=ids), "logit_cap": cap}
        attend = functools.partial(dot_product_attention, backend="triton", **options)
        out, pull_back = jax.vjp(attend, *rows)
        return pull_back(out)

    kv_heads = _HEADS // case.group
    dtype = jnp.dtype(case.dtype)
    with compile_target(case.chip) as (device,):
        shapes = [(1, _LENGTH, heads, case.head_dim) for heads in (_HEADS, kv_heads, kv_heads)]
        rows = [placed(shape, dtype, device) for shape in shapes]
        ids: Any = placed((1, _LENGTH), jnp.int32, device)
        programs = hlo.triton_programs(jax.jit(both_passes).lower(rows, ids))
        problem = Problem(
            target=current_target(),
            batch=1,
            q_len=_LENGTH,
            kv_len=_LENGTH,
            heads=_HEADS,
            kv_heads=kv_heads,
            head_dim=case.head_dim,
            dtype=dtype,
            mask=Mask(causal=True, segment_ids=ids),
            formula=Formula(logit_cap=cap),
        )
        tilings = tuning.for_problem(problem).tilings
        assert tilings is not None
    for program in programs:
        tiling = getattr(tilings, program.name)
        full, edge = (_cost(turn, tiling, case) for turn in machine_code.tile_loops(program))
        yield Profile(program, tiling, _fitting(program, case.chip), full, edge)


def of_the_bare_loop(case: Case, name: str, tiling: Tiling) -> Cost:
    """Returns the cost of the bare program of this name. It has no cap, whatever the case."""
    launch.library()
    bare = importlib.import_module("scripts.profile_triton.bare")
    with compile_target(case.chip) as (device,):
        rows = placed((_LENGTH, case.head_dim), case.dtype, device)
        numbers = placed((_LENGTH,), jnp.float32, device)
        outputs = {"forward": [rows, numbers], "query_gradient": [rows]}.get(name, [rows, rows])

        def run(*inputs: Array) -> list[Array]:
            return launch.launch(
                getattr(bare, name),
                inputs,
                [ShapeDtypeStruct(output.shape, output.dtype) for output in outputs],
                count=_LENGTH // tiling.own,
                spec=bare.Shape(_LENGTH, case.head_dim, tiling.own, tiling.step),
                tiling=tiling,
                capability=GPUS[case.chip].capability,
            )

        # The inputs are the query, key, value, d_out, lse and delta.
        lowered = jax.jit(run).lower(rows, rows, rows, rows, numbers, numbers)
        (program,) = hlo.triton_programs(lowered)
    return _cost(machine_code.tile_loops(program)[0], tiling, case)


def placed(shape: tuple[int, ...], dtype: Any, device: Any) -> ShapeDtypeStruct:
    """Returns the shape and dtype of an array that lies on this device."""
    sharding = jax.NamedSharding(jax.sharding.Mesh([device], "all"), jax.P())
    return ShapeDtypeStruct(shape, dtype, sharding=sharding)


def _cost(turn: Turn, tiling: Tiling, case: Case) -> Cost:
    logits = tiling.own * tiling.step
    return Cost(
        instructions=turn.instructions / logits,
        products=turn.multiply_adds / case.head_dim / logits,
        loaded_bytes=turn.loaded_bytes / logits,
        spills=turn.spill_instructions > 0,
    )


def _fitting(program: TritonProgram, chip: str) -> int:
    """Returns how many copies of the program a multiprocessor has room for."""
    # Registers are handed out 8 to a thread at a time, and CUDA keeps 1 KiB for each program.
    registers = math.ceil(program.registers / 8) * 8 * WARP * program.warps
    by_shared_memory = GPUS[chip].shared_kib * 1024 // (program.shared_bytes + 1024)
    return min(_REGISTERS // registers, by_shared_memory, _MOST_WARPS // program.warps)
