"""cuDNN's flash attention: whether it can run, and which of its forms a mask takes."""

import dataclasses
import os
import re
from collections.abc import Callable

import jax.numpy as jnp

from praxis_cudnn_attn import _jax, masks, structure
from praxis_cudnn_attn.kernels import blockwise, cudnn_call, refusals
from praxis_cudnn_attn.kernels.forms import Aligned, Covering, Either, Form, Union, round_up
from praxis_cudnn_attn.masks import Mask
from praxis_cudnn_attn.problem import Operands, Problem, Refusal
from praxis_cudnn_attn.structure import Documents

_AMPERE, _HOPPER = (8, 0), (9, 0)
_OLDEST_VERSION = 91002  # cuDNN's own frontend refuses attention on 9.10.0 and 9.10.1

# The packed backward pass takes workspace for every slot, used or not. Unless the user sets the
# number of slots, it stays under this.
_WORKSPACE_BUDGET = 4 * 2**30
_FEWEST_SLOTS = 4
_DETERMINISTIC = re.compile(
    r"--xla_gpu_(exclude_non)?deterministic_ops(?!=(false|0))", re.IGNORECASE
)


def why_not(problem: Problem) -> Refusal | None:
    target, mask = problem.target, problem.mask
    if target.platform != "cuda" or target.capability < _AMPERE:
        return refusals.wrong_device(problem, "an NVIDIA GPU, Ampere or newer")
    if name := _jax.missing_for_cudnn():
        return refusals.moved(name)
    if problem.logit_cap:
        return Refusal(
            f"it has no logit cap, and the model's is {problem.logit_cap:g}",
            "set atten_logit_cap=0",
            changes_maths=True,
        )
    if problem.dropout_rate:
        return refusals.DROPOUT
    if not problem.has_bias and mask.dense is None and not _positions_are_native(problem, mask):
        if mask.q_offset is not None:
            return refusals.QUERY_OFFSET
        return Refusal(
            "its window must be causal, over at least as many keys as queries",
            "set right_context=0",
            changes_maths=True,
        )
    head_limit = 256 if target.capability[0] == _HOPPER[0] else 128
    return (
        refusals.not_16_bit(problem)
        or refusals.head_too_large(problem, head_limit)
        or _library_fault(problem)
    )


def _library_fault(problem: Problem) -> Refusal | None:
    if problem.target.mode != "real":
        return None
    try:
        version = _jax.cudnn().check_cudnn_version()
    except RuntimeError as error:
        return Refusal(f"JAX cannot load it ({error})", "install the cuda12 or cuda13 extra")
    if version < _OLDEST_VERSION:
        return Refusal(f"version {version} has known faults", "install cuDNN 9.10.2 or newer")
    return None


def describe(problem: Problem) -> str:
    mask = problem.mask
    if _needs_bias(problem, mask):
        return "dense bias"
    native = ["window" if mask.window else "causal"] if mask.causal else []
    if not masks.arrays(mask):
        return " ".join(native) or "no mask"
    native.append("packed" if _can_pack(problem) else "one document a call")
    if mask.dense is not None:
        return f"{' '.join(native)} if the mask is recognised, else dense bias"
    return f"{' '.join(native)}, to {_slots(problem)} documents a row, else blockwise"


def prepare(problem: Problem, mask: Mask, x: Operands) -> Form:
    # A vmap lengthens the batch after the backend is chosen, and the compiler may divide it.
    batch, _, heads, _ = x.query.shape
    problem = dataclasses.replace(problem, batch=batch, heads=heads, kv_heads=x.key.shape[2])
    if _needs_bias(problem, mask):
        return cudnn_call.biased(problem, mask, x)
    if mask.dense is not None:
        return _recognised(problem, mask, x)
    if mask.prefix is not None:
        return Union(*(prepare(problem, part, x) for part in masks.split_prefix(mask)))

    def several_documents() -> Form:
        ranges = _ranges_without_window(mask, x)

        def fallback() -> Form:
            windowed = structure.clipped(ranges, mask, x.lengths[0]) if mask.window else ranges
            return blockwise.as_fallback(problem, mask, x, windowed)

        return _documents_or(problem, mask, x, ranges, mask.causal, fallback)

    row = structure.right_padded(mask, *x.extent)
    q_lengths, kv_lengths = row.queries.length[:, 0], row.keys.length[:, 0]
    if mask.q_padding is None and mask.kv_padding is None:
        one_document = cudnn_call.whole_rows(problem, x, mask.causal)
    else:
        one_document = cudnn_call.padded_rows(problem, x, mask.causal, q_lengths, kv_lengths)
    if not masks.arrays(mask):
        return one_document
    # Past the last key, a window could leave a query with nothing to see.
    fits = row.exact & jnp.all(q_lengths <= kv_lengths) if mask.window else row.exact
    return Either(fits, one_document, several_documents)


def _positions_are_native(problem: Problem, mask: Mask) -> bool:
    """Whether cuDNN's causal flag and window can say what the mask says about positions."""
    window_fits = mask.causal and mask.prefix is None and problem.q_len <= problem.kv_len
    return mask.q_offset is None and (mask.window is None or window_fits)


def _needs_bias(problem: Problem, mask: Mask) -> bool:
    by_head = mask.dense is not None and mask.dense.shape[1] > 1
    return problem.has_bias or by_head or not _positions_are_native(problem, mask)


def _can_pack(problem: Problem) -> bool:
    longest = round_up(max(problem.q_len, problem.kv_len), 2)
    elements = problem.batch * longest * problem.heads * round_up(problem.head_dim, 8)
    return (
        problem.target.capability >= _HOPPER
        and problem.max_segments != 1
        and (problem.max_segments is not None or _affordable_slots(problem) >= _FEWEST_SLOTS)
        and elements < 2**31  # the offsets count elements, in int32
    )


def _slots(problem: Problem) -> int:
    """How many documents a row may hold and still run on cuDNN."""
    if problem.max_segments is not None:
        return problem.max_segments
    wanted = min(max(problem.q_len // 256, 16), 64)
    return min(wanted, _affordable_slots(problem)) if _can_pack(problem) else wanted


def _affordable_slots(problem: Problem) -> int:
    return _WORKSPACE_BUDGET // _slot_bytes(problem)


def _slot_bytes(problem: Problem) -> int:
    """A float32 copy of the queries, with their statistics, and what else the case needs."""
    each_head = 4 * problem.q_len * (problem.head_dim + 1)
    if problem.kv_heads != problem.heads:  # the keys' and values' gradients, before their sums
        each_head += 4 * problem.kv_len * problem.head_dim
    if _DETERMINISTIC.search(os.environ.get("XLA_FLAGS", "")):  # the logits' gradients
        each_head += 2 * problem.q_len * problem.kv_len
    return problem.batch * problem.heads * each_head


def workspace_bytes(problem: Problem) -> int:
    """A lower bound on the backward workspace, which XLA learns only on a real GPU."""
    packs = (
        masks.arrays(problem.mask) and not _needs_bias(problem, problem.mask) and _can_pack(problem)
    )
    return _slot_bytes(problem) * (_slots(problem) if packs else 1)


def _ranges_without_window(mask: Mask, x: Operands) -> structure.KeyRanges:
    return structure.key_ranges(dataclasses.replace(mask, window=None), *x.extent)


def _recognised(problem: Problem, mask: Mask, x: Operands) -> Form:
    """A dense mask takes the first of these that it equals, on each device and at each step."""
    ranges = _ranges_without_window(mask, x)
    diagonal = jnp.minimum(jnp.arange(x.lengths[0]) + 1, x.lengths[1])
    only_causal = ranges.exact & jnp.all((ranges.start == 0) & (ranges.end == diagonal))

    def anything() -> Form:
        return cudnn_call.biased(problem, mask, x)

    def bidirectional() -> Form:
        return (
            anything() if mask.window else _documents_or(problem, mask, x, ranges, False, anything)
        )

    return Either(
        only_causal,
        cudnn_call.whole_rows(problem, x, causal=True),
        lambda: _documents_or(problem, mask, x, ranges, True, bidirectional),
    )


def _documents_or(
    problem: Problem,
    mask: Mask,
    x: Operands,
    ranges: structure.KeyRanges,
    causal: bool,
    otherwise: Callable[[], Form],
) -> Form:
    documents = structure.documents(ranges, causal=causal, slots=_slots(problem))
    fits = documents.exact & documents.on_diagonal if mask.window else documents.exact
    return Either(fits, _documents(problem, mask, x, documents, causal), otherwise)


def _documents(
    problem: Problem, mask: Mask, x: Operands, documents: Documents, causal: bool
) -> Form:
    if not _can_pack(problem):
        return cudnn_call.OneByOne(problem, causal, documents)
    packed = Aligned(cudnn_call.Packed(problem, causal, documents), *cudnn_call.aligned_sizes(x))
    if masks.sees_itself(mask, *x.lengths):
        return packed
    queries, keys = documents.queries.slot_of(x.lengths[0]), documents.keys.slot_of(x.lengths[1])
    return Covering(packed, queries[:, None] >= 0, keys >= 0)
