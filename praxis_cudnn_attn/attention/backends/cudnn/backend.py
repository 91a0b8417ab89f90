"""cuDNN's flash attention: whether it can run, and which of its forms a mask takes."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import jax.numpy as jnp

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.backends import base
from praxis_cudnn_attn.attention.backends.cudnn import bias as cudnn_bias
from praxis_cudnn_attn.attention.backends.cudnn import documents as cudnn_documents
from praxis_cudnn_attn.attention.backends.cudnn import public_call
from praxis_cudnn_attn.attention.kernels import Kernel, MergeKeySets, RuntimeBranch
from praxis_cudnn_attn.attention.masks import Mask, analysis
from praxis_cudnn_attn.attention.types import Operands, Problem, Refusal

_AMPERE, _HOPPER = (8, 0), (9, 0)
_OLDEST_VERSION = 91002  # cuDNN's own frontend refuses attention on 9.10.0 and 9.10.1
_NO_STATISTICS = "this JAX does not share cuDNN's softmax statistics"


class Cudnn(base.FusedBackend):
    platform = "cuda"
    dtypes = ("bfloat16", "float16")
    features = frozenset({"bias"})
    mask_parts = base.POSITIONS | base.DOCUMENTS | {"dense"}
    # It has no `private_imports`. Those of the packed layout turn off only that: see `documents`.

    def limits(self, problem: Problem) -> Iterator[Refusal]:
        capability, mask = problem.target.capability, problem.mask
        if capability < _AMPERE:
            yield base.wrong_device(problem, "an NVIDIA GPU, Ampere or newer")
            return
        # Any mask can be a bias, but one is built only where a T×S array exists already.
        if not problem.has_bias and mask.dense is None:
            yield from base.no_query_offset(problem)
            if not _window_is_native(problem, mask):
                reason = "its window must be causal, over at least as many keys as queries"
                yield Refusal(
                    reason, "use a window of (left, 0)", changes_maths=True, about="window"
                )
        yield from base.head_limit(problem, 256 if capability[0] == _HOPPER[0] else 128)
        if refusal := _library_fault(problem):
            yield refusal

    def describe(self, problem: Problem) -> str:
        form = _describe_mask(problem)
        if public_call.shares_statistics(problem.target):
            return form
        return f"{form}; the backward pass repeats the forward kernel, since {_NO_STATISTICS}"

    def prepare(self, problem: Problem, mask: Mask, operands: Operands) -> Kernel:
        batch, _, heads, _ = operands.query.shape
        sizes = {"batch": batch, "heads": heads, "kv_heads": operands.key.shape[2]}
        return _kernel_for(dataclasses.replace(problem, **sizes), mask, operands)  # type: ignore[arg-type]


BACKEND = Cudnn()


def _library_fault(problem: Problem) -> Refusal | None:
    version = problem.target.cudnn_version
    if version is not None and version < _OLDEST_VERSION:
        return base.not_installed(
            f"version {version} has known faults", "install cuDNN 9.10.2 or newer"
        )
    try:
        shares_statistics = public_call.shares_statistics(problem.target)
    except RuntimeError as error:
        return base.not_installed(
            f"JAX cannot load it ({error})", "install the cuda12 or cuda13 extra"
        )
    if not shares_statistics and (feature := _feature_that_needs_statistics(problem)):
        return base.not_installed(f"{_NO_STATISTICS}, which {feature} needs")
    return None


def _feature_that_needs_statistics(problem: Problem) -> str | None:
    mask = problem.mask
    if problem.formula.extra_logit is not None:
        return "the extra logit"
    if problem.on_ring:
        return "a ring of devices"
    if mask.prefix is not None and mask.dense is None and not _needs_bias(problem, mask):
        return "a prefix"
    return None


def _describe_mask(problem: Problem) -> str:
    mask = problem.mask
    if _needs_bias(problem, mask):
        return "dense bias"
    native = ["window" if mask.window else "causal"] if mask.causal else []
    if not masks.arrays(mask):
        return " ".join(native) or "no mask"
    documents = " ".join([*native, cudnn_documents.describe(problem)])
    if mask.dense is not None:
        return f"{documents}; a dense bias if the mask is not made of documents"
    return f"{documents}; {problem.fallback} if a document is in several pieces"


def _kernel_for(problem: Problem, mask: Mask, operands: Operands) -> Kernel:
    if _needs_bias(problem, mask):
        return cudnn_bias.biased(problem, mask, operands)
    if mask.dense is not None:
        return _recognised(problem, mask, operands)
    if mask.prefix is not None:
        return MergeKeySets(
            *(_kernel_for(problem, part, operands) for part in masks.split_prefix(mask))
        )

    def several_documents() -> Kernel:
        ranges = _ranges_without_window(mask, operands)
        fallback = functools.partial(base.prepare_fallback, problem, mask, operands)
        return _documents_or(problem, mask, operands, ranges, mask.causal, fallback)

    row = analysis.right_padded(mask, *operands.extent)
    q_lengths, kv_lengths = row.queries, row.keys
    if mask.q_padding is None and mask.kv_padding is None:
        one_document = public_call.whole_rows(problem, operands, mask.causal)
    else:
        one_document = public_call.padded_rows(
            problem, operands, mask.causal, q_lengths, kv_lengths
        )
    if not masks.arrays(mask):
        return one_document
    # A batch with no document, as a ring's step can be, is left to make no call at all.
    fits = row.exact & jnp.any((q_lengths > 0) & (kv_lengths > 0))
    if mask.window:  # past the last key, it could leave a query with nothing to see
        fits &= jnp.all(q_lengths <= kv_lengths)
    return RuntimeBranch(fits, one_document, several_documents)


def _window_is_native(problem: Problem, mask: Mask) -> bool:
    left_only = mask.causal and mask.prefix is None
    return mask.window is None or (left_only and problem.q_len <= problem.kv_len)


def _needs_bias(problem: Problem, mask: Mask) -> bool:
    by_head = mask.dense is not None and mask.dense.shape[1] > 1
    is_native = mask.q_offset is None and _window_is_native(problem, mask)
    return problem.has_bias or by_head or not is_native


def _ranges_without_window(mask: Mask, operands: Operands) -> analysis.KeyRanges:
    return analysis.key_ranges(dataclasses.replace(mask, window=None), *operands.extent)


def _recognised(problem: Problem, mask: Mask, operands: Operands) -> Kernel:
    """A dense mask takes the first of these that it equals, on each device and at each step."""
    ranges = _ranges_without_window(mask, operands)
    diagonal = jnp.minimum(jnp.arange(operands.lengths[0]) + 1, operands.lengths[1])
    only_causal = ranges.exact & jnp.all((ranges.start == 0) & (ranges.end == diagonal))

    def anything() -> Kernel:
        return cudnn_bias.biased(problem, mask, operands)

    def bidirectional() -> Kernel:
        return (
            anything()
            if mask.window
            else _documents_or(problem, mask, operands, ranges, False, anything)
        )

    return RuntimeBranch(
        only_causal,
        public_call.whole_rows(problem, operands, causal=True),
        lambda: _documents_or(problem, mask, operands, ranges, True, bidirectional),
    )


def _documents_or(
    problem: Problem,
    mask: Mask,
    operands: Operands,
    ranges: analysis.KeyRanges,
    causal: bool,
    otherwise: Callable[[], Kernel],
) -> Kernel:
    documents = analysis.documents(ranges, causal=causal)
    fits = documents.exact & documents.on_diagonal if mask.window else documents.exact
    return RuntimeBranch(fits, cudnn_documents.DocumentCalls(problem, causal, documents), otherwise)
