"""The attention calls that are tuned."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from praxis_cudnn_attn.attention import masks, selection
from praxis_cudnn_attn.attention.api import dot_product_attention
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.selection import Choice
from praxis_cudnn_attn.attention.tuning import Tuned
from praxis_cudnn_attn.attention.types import Problem
from praxis_cudnn_attn.tools.bench.workloads import Workload

EMULATED_TOKENS = 256


@dataclasses.dataclass
class Calls:
    """Layers that pose the same problem."""

    paths: list[str]
    choice: Choice
    masks: list[Mask]  # for each batch, the first device's

    def on(self, backend: str, tuned: Tuned | None = None) -> Choice:
        """The choice under this name of a backend. It raises `BackendError` if there is none."""
        problem = self.choice.problem
        options = dataclasses.replace(problem.options, backend=backend)
        problem = dataclasses.replace(problem, options=options)
        return selection.choose(problem, selection.Caller(), tuned or self.choice.route.tuned)


def of_workload(workload: Workload) -> Calls:
    """The workload's attention alone, whatever its scope."""
    if workload.devices > 1:
        raise ValueError(
            f"Expected a workload for one device, got {workload.name}, for {workload.devices}. "
            "Name one with the length of a device's share, or an experiment with --exp."
        )
    batch, heads, lengths = workload.batch, workload.heads, (workload.q_len, workload.tokens)
    # With no ids, a tuning file can tell these rows from packed ones.
    mask = Mask(causal=True)
    if workload.scope == "decode":
        mask = workload.cache_mask(workload.cache_lengths())
    elif not workload.only_causal:
        mask = workload.mask(*(jnp.asarray(workload.segment_ids(size)) for size in lengths))
    query = batch, workload.q_len, heads, workload.head_dim
    key = batch, workload.tokens, workload.kv_heads or heads, workload.head_dim
    shapes = [query, key, key, *[(1, heads, *lengths)] * (workload.pattern == "bias")]

    def attend(*arrays: jax.Array) -> Any:
        if workload.scope == "decode":
            given: dict[str, Any] = workload.step_arguments(*arrays)
            given["value_size"] = workload.value_size
        else:
            given = dict(zip(("query", "key", "value", "bias"), arrays, strict=False))
            given["logit_cap"] = workload.logit_cap
        return dot_product_attention(**given, mask=mask)

    with selection.recording() as choices:
        jax.eval_shape(attend, *(jax.ShapeDtypeStruct(shape, workload.dtype) for shape in shapes))
    (choice,) = choices.values()
    return Calls([workload.name], choice, [masks.canonical(mask, batch, heads, *lengths)])


def shrunk(calls: Calls) -> Calls:
    """The start of the first row, with one key head: as much as the emulator runs in a second."""
    whole = calls.choice.problem
    problem = whole.resized(
        batch=1,
        q_len=min(whole.q_len, EMULATED_TOKENS),
        kv_len=min(whole.kv_len, EMULATED_TOKENS),
        heads=min(whole.heads // whole.kv_heads, 2),
        kv_heads=1,
    )
    choice = dataclasses.replace(calls.choice, route=calls.choice.route.with_problem(problem))
    return Calls(calls.paths, choice, [cropped(calls.masks[0], problem)])


def cropped(mask: Mask, problem: Problem) -> Mask:
    """Its first rows, heads and positions, as many as the problem has."""
    sizes = {"b": problem.batch, "n": problem.heads, "t": problem.q_len, "s": problem.kv_len}
    return masks.map_arrays(mask, lambda array, axes: array[tuple(slice(sizes[a]) for a in axes)])
