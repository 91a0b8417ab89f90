"""The rules by which `auto` passes over a kernel that would give the exact result.

The reason is nearly always speed or memory. A backend that the user names is not subject to them.
Keep "What `auto` chooses", in docs/backends.md, in step with this file.
"""

from jax.export import is_symbolic_dim

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.backends import blockwise
from praxis_cudnn_attn.attention.backends.base import Backend, Branch
from praxis_cudnn_attn.attention.backends.cudnn import backend as cudnn
from praxis_cudnn_attn.attention.target import BLACKWELL, HOPPER
from praxis_cudnn_attn.attention.types import Problem, Refusal

# Against FlashAttention-2, cuDNN has been timed at 1.7 to 2.3 times the speed on an H100, but at
# 0.8 on an A100 and 0.9 on an RTX PRO 6000: https://github.com/huggingface/transformers/pull/48163

# On Blackwell, NVIDIA's open kernel took 7 times as long with 3% of its grid in use, and each spare
# slot adds a row's programs to that grid: https://github.com/NVIDIA/cudnn-frontend/issues/618
_TOKENS_A_LONG_DOCUMENT = 1024
_FEWEST_LONG_DOCUMENTS = 2
_MOST_LONG_DOCUMENTS = 8

# In AXLearn's published timings on an H100, XLA beat a kernel like our Triton one on a cache of
# this size: one row of 32k keys with one head of 128. On larger ones the kernel won.
_SMALL_CACHE_BYTES = 16 * 2**20

# Up to this many logits a head, `auto` prefers the dense product to `blockwise`. On a CPU that was
# measured to be faster. The accelerator's figure is an estimate.
_SHORT_ON_CPU = 256**2
_SHORT_ON_ACCELERATOR = 1024**2

# With fewer numbers than this in its queries and keys, a call's memory does not matter.
_TINY_CALL = 2**19
_MORE_MEMORY = "on rows this short it could need more memory than stock"


def objection(
    branch: Branch, problem: Problem, *, has_triton: bool, is_measured: bool
) -> Refusal | None:
    """Returns why `auto` leaves out this branch, or None if it keeps it.

    If `auto` leaves out a backend's first branch, it passes over the whole backend.

    Args:
      branch: A branch that gives the exact result.
      problem: The call as the caller made it, before `Backend.as_received`.
      has_triton: Whether Triton could take the call in cuDNN's place.
      is_measured: Whether a tuning file moves the branch's backend to the front.
    """
    if branch.backend == "cudnn":
        return _objection_to_cudnn(branch, problem, has_triton=has_triton, is_measured=is_measured)
    if branch.backend == "triton":
        return _objection_to_triton(problem)
    if branch.backend == "blockwise":
        return _objection_to_blockwise(problem)
    return None


def _objection_to_cudnn(
    branch: Branch, problem: Problem, *, has_triton: bool, is_measured: bool
) -> Refusal | None:
    fault = cudnn.fault_under_determinism(problem)
    if fault:
        return _passed_over("cudnn", fault)
    if has_triton:
        reason = _why_triton_does_better(branch, problem, is_measured)
        if reason:
            return _passed_over("cudnn", reason)
    # cuDNN's inputs are copied several times, and a bias has a T×S gradient for each row.
    if _has_short_rows(problem, head_sizes=16 if problem.has_bias else 4):
        return _passed_over("cudnn", _MORE_MEMORY)
    return None


def _objection_to_triton(problem: Problem) -> Refusal | None:
    # For products in TF32, Triton gets rounded copies of its float32 inputs.
    is_tf32 = not problem.target.multiplies_full_float32(problem.precision)
    if problem.dtype == "float32" and is_tf32 and _has_short_rows(problem, head_sizes=2):
        return _passed_over("triton", _MORE_MEMORY)
    return None


def _objection_to_blockwise(problem: Problem) -> Refusal | None:
    if problem.sequence_is_sharded or problem.has_cache:
        return None
    limit = _SHORT_ON_CPU if problem.target.platform == "cpu" else _SHORT_ON_ACCELERATOR
    if problem.q_len * problem.kv_len <= limit:
        reason = "rows this short are not worth its loop"
        return Refusal(reason, "use backend='blockwise' to save memory")
    return None


def _why_triton_does_better(branch: Branch, problem: Problem, is_measured: bool) -> str | None:
    """Returns why Triton is better for this call than this branch of cuDNN, or None."""
    parts = masks.parts(problem.mask)
    if problem.has_compact_bias:
        return "it would need the bias as a T×S array"
    if branch.label == cudnn.WITH_A_BIAS and not problem.has_bias:
        return "it would need the mask as a T×S bias"
    if branch.label == cudnn.AFTER_A_CACHE and parts != {"causal", "q_offset"}:
        return "an offset takes two of its calls, and each would branch on the mask's arrays"
    if is_measured:  # a timing outranks the rules of thumb below
        return None

    takes_whole_rows = branch.label == ""
    if takes_whole_rows and parts - {"causal", "window"} == {"q_padding", "kv_lengths"}:
        return "with lengths for the queries too, it takes more memory than JAX's own call"
    is_capped_or_packed = problem.formula.logit_cap or branch.label == cudnn.PACKED
    if is_capped_or_packed and problem.target.capability[0] not in (HOPPER, BLACKWELL):
        return (
            "published timings favour it only on Hopper and Blackwell, so elsewhere a cap or "
            "packed rows go to triton"
        )
    return None


def slots_a_row(problem: Problem, *, has_triton: bool, is_measured: bool) -> int | None:
    """Returns how many slots `auto` wants for each packed row, or None for cuDNN's usual number.

    On Blackwell it wants so few that rows of many short documents go to Triton. The arguments are
    as for `objection`.
    """
    if problem.target.capability[0] != BLACKWELL or is_measured or not has_triton:
        return None
    long_documents = problem.q_len // _TOKENS_A_LONG_DOCUMENT
    return min(max(long_documents, _FEWEST_LONG_DOCUMENTS), _MOST_LONG_DOCUMENTS)


def objection_while_decoding(backend: Backend, problem: Problem) -> Refusal | None:
    """Returns why `auto` passes over this backend for a call on a cache, or None.

    This is asked first, before whether the backend could take the call at all.
    """
    if problem.has_cache and "cache" not in backend.features:
        return Refusal("it is not made for decoding", about="decoding")
    if not problem.is_decoding or problem.is_served:
        return None

    if backend.name == "triton" and not is_symbolic_dim(problem.batch):
        numbers_a_token = problem.kv_heads * (problem.head_dim + problem.value_size)
        cache_bytes = problem.batch * problem.kv_len * numbers_a_token * problem.dtype.itemsize
        if cache_bytes <= _SMALL_CACHE_BYTES:
            return _passed_over("triton", "XLA is reported to be faster on a cache this small")

    if backend.name == "blockwise":
        if problem.target.platform != "cpu":
            reason = "while decoding, each turn of its loop would wait for the host"
            return _passed_over("blockwise", reason)
        if problem.kv_len <= blockwise.SMALLEST_SIDE:
            return _passed_over("blockwise", "a cache this short has no tile to skip")
    return None


def _has_short_rows(problem: Problem, head_sizes: int) -> bool:
    """Returns whether the rows are so short that stock's logits may take less memory than a kernel.

    That is so if a row's length is under `head_sizes` times the size of a head. A call that is too
    small for its memory to matter does not count.
    """
    if problem.on_ring or problem.has_cache:  # stock would hold far more than this device's keys
        return False
    head_size = max(problem.head_dim, problem.value_size)
    tokens = problem.q_len + problem.kv_len
    if problem.batch * problem.heads * tokens * head_size <= _TINY_CALL:
        return False
    # With T and S both of this length, there would be as many logits for each token.
    length = 2 * problem.q_len * problem.kv_len / tokens
    return length < head_sizes * head_size


def _passed_over(backend: str, reason: str) -> Refusal:
    """Returns the refusal for a backend that would be exact, but that `auto` does not prefer."""
    return Refusal(reason, f"use backend={backend!r} to run on it anyway", about="choice")
