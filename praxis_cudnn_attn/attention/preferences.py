"""When `auto` passes over a kernel that would be exact. The manual has each function as a table."""

from jax.export import is_symbolic_dim

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.backends import blockwise
from praxis_cudnn_attn.attention.backends.base import Backend, Branch
from praxis_cudnn_attn.attention.backends.cudnn import backend as cudnn
from praxis_cudnn_attn.attention.types import Problem, Refusal

# Against FlashAttention-2, cuDNN has been timed at 1.7 to 2.3 times the speed on an H100, but at
# 0.8 on an A100 and 0.9 on an RTX PRO 6000: https://github.com/huggingface/transformers/pull/48163
_HOPPER_AND_BLACKWELL = 9, 10

# On Blackwell, NVIDIA's open kernel took 7 times as long with 3% of its grid in use, and each spare
# slot adds a row's programs to that grid: https://github.com/NVIDIA/cudnn-frontend/issues/618
_BLACKWELL = 10
_TOKENS_A_LONG_DOCUMENT, _FEWEST_LONG_DOCUMENTS, _MOST_LONG_DOCUMENTS = 1024, 2, 8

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
    """Why `auto` leaves out this branch. If it is a backend's first, that backend is passed over.

    Args:
      branch: One that gives the exact result.
      problem: As the caller posed it.
      has_triton: Whether Triton could take the call in cuDNN's place.
      is_measured: Whether a tuning file puts the branch's backend first.
    """
    if branch.backend == "cudnn":
        if fault := cudnn.fault_under_determinism(problem):
            return _passed_over("cudnn", fault)
        if has_triton and (reason := _why_triton_does_better(branch, problem, is_measured)):
            return _passed_over("cudnn", reason)
        # Its inputs are copied several times, and a bias has a T×S gradient for each row.
        if _has_short_rows(problem, head_sizes=16 if problem.has_bias else 4):
            return _passed_over("cudnn", _MORE_MEMORY)

    if branch.backend == "triton":
        is_tf32 = not problem.target.multiplies_full_float32(problem.precision)
        rounds_a_copy = problem.dtype == "float32" and is_tf32
        if rounds_a_copy and _has_short_rows(problem, head_sizes=2):
            return _passed_over("triton", _MORE_MEMORY)

    if branch.backend == "blockwise" and not (problem.sequence_is_sharded or problem.has_cache):
        limit = _SHORT_ON_CPU if problem.target.platform == "cpu" else _SHORT_ON_ACCELERATOR
        if problem.q_len * problem.kv_len <= limit:
            reason = "rows this short are not worth its loop"
            return Refusal(reason, "use backend='blockwise' to save memory")
    return None


def _why_triton_does_better(branch: Branch, problem: Problem, is_measured: bool) -> str | None:
    parts = masks.parts(problem.mask)
    if problem.has_compact_bias:
        return "it would need the bias as a T×S array"
    if branch.label == cudnn.WITH_A_BIAS and not problem.has_bias:
        return "it would need the mask as a T×S bias"
    if branch.label == cudnn.AFTER_A_CACHE and parts != {"causal", "q_offset"}:
        return "an offset takes two of its calls, and each would branch on the mask's arrays"
    if is_measured:  # a timing outranks the rules of thumb below
        return None
    if branch.label == "" and parts - {"causal", "window"} == {"q_padding", "kv_lengths"}:
        return "with lengths for the queries too, it takes more memory than JAX's own call"
    is_capped_or_packed = problem.formula.logit_cap or branch.label == cudnn.PACKED
    if is_capped_or_packed and problem.target.capability[0] not in _HOPPER_AND_BLACKWELL:
        return (
            "published timings favour it only on Hopper and Blackwell, so elsewhere a cap or "
            "packed rows go to triton"
        )
    return None


def slots_a_row(problem: Problem, *, has_triton: bool, is_measured: bool) -> int | None:
    """Few enough that rows of many short documents go to Triton. None leaves it to cuDNN."""
    if problem.target.capability[0] != _BLACKWELL or is_measured or not has_triton:
        return None
    long_documents = problem.q_len // _TOKENS_A_LONG_DOCUMENT
    return min(max(long_documents, _FEWEST_LONG_DOCUMENTS), _MOST_LONG_DOCUMENTS)


def objection_while_decoding(backend: Backend, problem: Problem) -> Refusal | None:
    """Why `auto` does not even ask this backend about a call on a cache."""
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
    """Whether the rows are shorter than so many head sizes, in a call whose memory matters."""
    if problem.on_ring or problem.has_cache:  # stock would hold far more than this device's keys
        return False
    head_size = max(problem.head_dim, problem.value_size)
    tokens = problem.q_len + problem.kv_len
    if problem.batch * problem.heads * tokens * head_size <= _TINY_CALL:
        return False
    # A square of this side has as many logits for each token.
    length = 2 * problem.q_len * problem.kv_len / tokens
    return length < head_sizes * head_size


def _passed_over(backend: str, reason: str) -> Refusal:
    return Refusal(reason, f"use backend={backend!r} to run on it anyway", about="choice")
