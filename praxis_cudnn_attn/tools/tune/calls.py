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
    """The calls of layers that pose the same problem, with the masks of real batches."""

    paths: list[str]
    choice: Choice
    masks: list[Mask]  # for each batch, the first device's

    def choice_for(self, backend: str, tuned: Tuned | None = None) -> Choice:
        """Returns the choice that naming this backend gives, or raises `BackendError`.

        If `tuned` is given, it replaces the tiles and the order of backends that are in force.
        """
        problem = self.choice.problem
        options = dataclasses.replace(problem.options, backend=backend)
        problem = dataclasses.replace(problem, options=options)
        return selection.choose(problem, selection.Caller(), tuned or self.choice.route.tuned)


def from_workload(workload: Workload) -> Calls:
    """Returns the call of a workload's attention alone, whatever its scope."""
    if workload.devices > 1:
        raise ValueError(
            f"Expected a workload for one device, got {workload.name}, for {workload.devices}. "
            "Name one with the length of a device's share, or an experiment with --exp."
        )
    batch, heads, q_len, kv_len = workload.batch, workload.heads, workload.q_len, workload.tokens
    mask = _workload_mask(workload)
    query_shape = (batch, q_len, heads, workload.head_dim)
    key_shape = (batch, kv_len, workload.kv_heads or heads, workload.head_dim)
    shapes = [query_shape, key_shape, key_shape]
    if workload.pattern == "bias":
        shapes.append((1, heads, q_len, kv_len))

    def attend(*arrays: jax.Array) -> Any:
        if workload.scope == "decode":
            arguments: dict[str, Any] = workload.step_arguments(*arrays)
            arguments["value_size"] = workload.value_size
        else:
            arguments = dict(zip(("query", "key", "value", "bias"), arrays, strict=False))
            arguments["logit_cap"] = workload.logit_cap
        return dot_product_attention(**arguments, mask=mask)

    with selection.recording() as choices:
        jax.eval_shape(attend, *(jax.ShapeDtypeStruct(shape, workload.dtype) for shape in shapes))
    (choice,) = choices.values()
    return Calls([workload.name], choice, [masks.canonical(mask, batch, heads, q_len, kv_len)])


def _workload_mask(workload: Workload) -> Mask:
    if workload.scope == "decode":
        return workload.cache_mask(workload.cache_lengths())
    if workload.only_causal:
        return Mask(causal=True)  # with no ids, a tuning file can tell these rows from packed ones
    q_ids = jnp.asarray(workload.segment_ids(workload.q_len))
    kv_ids = jnp.asarray(workload.segment_ids(workload.tokens))
    return workload.mask(q_ids, kv_ids)


def shrink_for_emulator(calls: Calls) -> Calls:
    """Cuts calls down to what the emulator runs in a second: one key head, and a row's start."""
    whole = calls.choice.problem
    problem = whole.resized(
        batch=1,
        q_len=min(whole.q_len, EMULATED_TOKENS),
        kv_len=min(whole.kv_len, EMULATED_TOKENS),
        heads=min(whole.heads // whole.kv_heads, 2),
        kv_heads=1,
    )
    choice = dataclasses.replace(calls.choice, route=calls.choice.route.with_problem(problem))
    return Calls(calls.paths, choice, [crop_mask(calls.masks[0], problem)])


def crop_mask(mask: Mask, problem: Problem) -> Mask:
    """Returns the mask's first rows, heads and positions, as many as the problem has."""
    sizes = {"b": problem.batch, "n": problem.heads, "t": problem.q_len, "s": problem.kv_len}

    def crop(array: Any, axes: str) -> Any:
        return array[tuple(slice(sizes[axis]) for axis in axes)]

    return masks.map_arrays(mask, crop)
