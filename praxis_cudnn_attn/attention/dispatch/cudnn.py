"""cuDNN's forms, in the table's order."""

import dataclasses
from collections.abc import Iterator

import jax.numpy as jnp
from jax import Array

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.backends import base
from praxis_cudnn_attn.attention.backends.cudnn import (
    bias,
    handler,
    packed_rows,
    public_call,
    rows,
    workspace,
)
from praxis_cudnn_attn.attention.backends.cudnn import packed as cudnn_slots
from praxis_cudnn_attn.attention.backends.cudnn.slots import Slots
from praxis_cudnn_attn.attention.dispatch.form import Contest, Form, Share
from praxis_cudnn_attn.attention.kernels import (
    Block,
    Kernel,
    MergeKeySets,
    ZeroUnused,
    on_zeroed_keys,
)
from praxis_cudnn_attn.attention.masks import Mask, analysis
from praxis_cudnn_attn.attention.masks.documents import Documents, in_all_rows
from praxis_cudnn_attn.attention.types import Problem, Refusal

_PADDINGS = frozenset({"q_padding", "kv_padding", "kv_lengths"})
_HARMLESS = 2.0**40  # no product of such a number with a query or a gradient overflows
# XLA marks only the first of them as deterministic, and then finds no graph for the others.
# https://github.com/openxla/xla/pull/46500 would mend it.
_FAILS_IF_REPEATED = "under its determinism flags, XLA fails on two like backward calls of cuDNN"


# Against FlashAttention-2, cuDNN has been timed at 1.7 to 2.3 times the speed on an H100, but at
# 0.8 on an A100 and 0.9 on an RTX PRO 6000: https://github.com/huggingface/transformers/pull/48163
_HOPPER_AND_BLACKWELL = 9, 10


class _Cudnn(Form):
    backend = "cudnn"

    def needs_the_handler(self, problem: Problem) -> bool:
        return bool(problem.formula.logit_cap)

    def refusals(self, problem: Problem) -> Iterator[Refusal]:
        if not self.needs_the_handler(problem):
            yield from public_call.refusals(problem, self._needs_statistics_for(problem))
        elif problem.batch > cudnn_slots.GRID_LIMIT:
            yield Refusal(f"with a cap it takes at most {cudnn_slots.GRID_LIMIT:,} rows")
        elif refusal := handler.refusal(problem.target):
            yield refusal

    def why_auto_skips(self, problem: Problem, contest: Contest) -> Refusal | None:
        if fault := self._fault_under_determinism(problem):
            return self.passed_over(fault)
        if contest.rival is None:
            return None
        reason = self._drawback(problem, contest)
        is_proven = contest.is_measured or problem.target.capability[0] in _HOPPER_AND_BLACKWELL
        if not reason and self.needs_the_handler(problem) and not is_proven:
            reason = (
                "published timings favour it only on Hopper and Blackwell, so elsewhere a cap or "
                f"packed rows go to {contest.rival}"
            )
        return self.passed_over(reason) if reason else None

    def takes_any_data(self, problem: Problem) -> bool:
        return False

    def _drawback(self, problem: Problem, contest: Contest) -> str | None:
        """Why the contest's rival would do better."""
        return None

    def _needs_statistics_for(self, problem: Problem) -> str | None:
        """What it is that joins this form's result to another by their log-sum-exps."""
        if problem.formula.has_extra_logit:
            return "the extra logit"
        if problem.formula.returns_lse:
            return "return_residual"
        return "a ring of devices" if problem.on_ring else None

    def _fault_under_determinism(self, problem: Problem) -> str:
        if not self.needs_the_handler(problem):
            return _FAILS_IF_REPEATED * workspace.is_deterministic()
        is_quadratic = workspace.is_quadratic(problem.target.capability)
        return "under XLA's determinism flags its backward pass keeps a T×S array" * is_quadratic

    def _with_caveats(self, problem: Problem, words: str) -> str:
        caveat = "" if self.needs_the_handler(problem) else public_call.caveat(problem.target)
        return "; ".join(filter(None, (words, self._fault_under_determinism(problem), caveat)))


class AfterACache(_Cudnn):
    """It is causal with a known offset, so every query sees all of the first keys."""

    def is_for(self, problem: Problem) -> bool:
        offset, mask = problem.known_offset, problem.mask
        is_simple = masks.parts(mask) <= base.DOCUMENTS | {"causal", "q_offset"}
        is_within = offset is not None and 0 < offset < problem.kv_len
        return is_within and mask.causal and is_simple and not problem.has_bias

    def describe(self, problem: Problem) -> str:
        words = f"one call for the first {problem.known_offset} keys, and a causal one for the rest"
        return self._with_caveats(problem, words)

    def fits(self, share: Share) -> bool:
        return share.mask.q_offset is not None

    def build(self, share: Share) -> Kernel:
        offset, (q_len, kv_len) = share.problem.known_offset or 0, share.operands.lengths
        whole = share.prepare, share.mask, share.operands
        return MergeKeySets(
            Block(*whole, (0, q_len), (0, offset), causal=False),
            Block(*whole, (0, q_len), (offset, min(q_len, kv_len - offset)), causal=True),
        )

    def _drawback(self, problem: Problem, contest: Contest) -> str | None:
        if masks.parts(problem.mask) == {"causal", "q_offset"}:
            return None
        return "an offset takes two of its calls, and each would branch on the mask's arrays"

    def _needs_statistics_for(self, problem: Problem) -> str | None:
        return super()._needs_statistics_for(problem) or "an offset"


class Bias(_Cudnn):
    """For a call that has a bias, or a mask that cuDNN's flags cannot say."""

    label = "with a dense bias"

    def is_for(self, problem: Problem) -> bool:
        mask = problem.mask
        by_head = mask.dense is not None and mask.dense.shape[1] > 1
        has_flags = mask.q_offset is None and _has_a_flag_for_the_window(problem)
        return (problem.has_bias or by_head or not has_flags) and not AfterACache().is_for(problem)

    def needs_the_handler(self, problem: Problem) -> bool:
        return False

    def refusals(self, problem: Problem) -> Iterator[Refusal]:
        is_a_square = problem.has_bias or problem.mask.dense is not None
        if is_a_square and (cap := problem.formula.logit_cap):
            reason = f"it cannot cap logits that have a T×S bias, and the model's cap is {cap:g}"
            yield Refusal(reason, "pass logit_cap=None", changes_maths=True, about="logit_cap")
        # Any mask can be a bias, but one is built only where a T×S array exists already.
        if not is_a_square:
            yield from base.no_query_offset(problem)
            if not _has_a_flag_for_the_window(problem):
                yield _window_refusal(problem)
        yield from super().refusals(problem)

    def takes_any_data(self, problem: Problem) -> bool:
        return not problem.has_bias and problem.dtype != jnp.float16

    def describe(self, problem: Problem) -> str:
        return self._with_caveats(problem, "dense bias")

    def fits(self, share: Share) -> Array | bool:
        return bias.is_exact(share.problem, share.mask, share.operands)

    def build(self, share: Share) -> Kernel:
        return bias.biased(share.problem, share.mask, share.operands)

    def _drawback(self, problem: Problem, contest: Contest) -> str | None:
        if not problem.has_bias:
            return "it would need the mask as a T×S bias"
        return None


class _ByFlags(_Cudnn):
    """A form that says the mask with lengths and flags, and needs no T×S array."""

    def is_for(self, problem: Problem) -> bool:
        return not Bias().is_for(problem)

    def most_documents(self, problem: Problem) -> int | None:
        return 0 if _needs_a_prefix_flag(problem) else self._most_documents(problem)

    def _most_documents(self, problem: Problem) -> int:
        return 1

    def _drawback(self, problem: Problem, contest: Contest) -> str | None:
        return "it has no flag for a prefix" if _needs_a_prefix_flag(problem) else None


class Rows(_ByFlags):
    """Each row is at most one document, which starts at position 0."""

    def takes_any_data(self, problem: Problem) -> bool:
        return masks.arrays(problem.mask).keys() <= {"q_offset"}

    def describe(self, problem: Problem) -> str:
        words = "lengths" if _has_only_lengths(problem.mask) else "one document a row"
        words = _with_flags(problem, "" if self.takes_any_data(problem) else words)
        return self._with_caveats(problem, words or "no mask")

    def fits(self, share: Share) -> Array | bool:
        mask = share.mask
        if not masks.arrays(mask):
            return True
        found = _documents(share, causal := _reads_as_causal(mask))
        if not masks.parts(mask) & _PADDINGS:
            return found.fill_their_rows(causal=causal) & _has_harmless_padding(share)
        # A batch with no document, as a ring's step can be, is not sent to cuDNN.
        fits = found.one_for_each_row() & (found.total > 0)
        if mask.window:  # past the last key, it could leave a query with nothing to see
            fits &= in_all_rows(found.on_diagonal)
        return fits & _has_harmless_padding(share)

    def build(self, share: Share) -> Kernel:
        problem, mask, operands = share.problem, share.mask, share.operands
        causal = _reads_as_causal(mask)
        if not masks.arrays(mask):
            return on_zeroed_keys(rows.whole(problem, operands, causal), mask, operands)
        if not masks.parts(mask) & _PADDINGS:
            return rows.whole(problem, operands, causal)
        found = _documents(share, causal)
        lengths = found.queries.length[:, 0], found.keys.length[:, 0]
        return rows.padded(problem, operands, causal, *lengths)

    def _drawback(self, problem: Problem, contest: Contest) -> str | None:
        has_both = _has_only_lengths(problem.mask) and problem.mask.q_padding is not None
        if has_both and not contest.is_measured:
            return "with lengths for the queries too, it takes more memory than JAX's own call"
        return super()._drawback(problem, contest)


@dataclasses.dataclass(frozen=True)
class _Documents(_ByFlags):
    """A form for rows of several documents.

    An array does not say whether its documents are causal. So each such form has a second row in
    the table, which reads an array's documents as bidirectional.
    """

    as_bidirectional: bool = False

    def is_for(self, problem: Problem) -> bool:
        mask = problem.mask
        if self.as_bidirectional and (mask.dense is None or mask.window):
            return False
        return not _has_only_lengths(mask) and super().is_for(problem)

    def fits(self, share: Share) -> Array:
        found = self._documents(share)
        fits = in_all_rows(found.exact & found.on_diagonal if share.mask.window else found.exact)
        return fits & _has_harmless_padding(share)

    def _causal(self, share: Share) -> bool:
        return _reads_as_causal(share.mask) and not self.as_bidirectional

    def _documents(self, share: Share) -> Documents:
        return _documents(share, self._causal(share))


class Packed(_Documents):
    """One call takes all of the batch's documents, each where it lies."""

    label = "packed"

    def needs_the_handler(self, problem: Problem) -> bool:
        return True

    def refusals(self, problem: Problem) -> Iterator[Refusal]:
        return cudnn_slots.refusals(problem)

    def _most_documents(self, problem: Problem) -> int:
        return cudnn_slots.for_each_row(problem)

    def describe(self, problem: Problem) -> str:
        slots = cudnn_slots.for_rows(problem, problem.batch)
        return self._with_caveats(problem, _with_flags(problem, f"packed, up to {slots} documents"))

    def fits(self, share: Share) -> Array:
        total = self._documents(share).total
        return super().fits(share) & (total > 0) & (total <= self._slots(share))

    def ahead(self, share: Share) -> Kernel | None:
        sides = Slots.fill(self._documents(share), self._slots(share))
        return packed_rows.packed(share.problem, share.operands, self._causal(share), *sides)

    def build(self, share: Share) -> Kernel:
        call, found = share.ahead, self._documents(share)
        assert call is not None
        if masks.sees_itself(share.mask, *share.operands.lengths):  # each position is in a slot
            return call
        return ZeroUnused(call, found.queries.owner[:, None] >= 0, found.keys.owner >= 0)

    def _slots(self, share: Share) -> int:
        return cudnn_slots.for_rows(share.problem, len(share.operands.query))


class MaskAsBias(Bias):
    """For an array that is not made of documents."""

    def is_for(self, problem: Problem) -> bool:
        is_capped = problem.formula.logit_cap
        return problem.mask.dense is not None and not (is_capped or super().is_for(problem))

    def describe(self, problem: Problem) -> str:
        return "a dense bias if the mask is not made of documents"


def _documents(share: Share, causal: bool) -> Documents:
    return analysis.documents(share.mask, share.operands.extent, causal=causal)


def _needs_a_prefix_flag(problem: Problem) -> bool:
    return problem.mask.prefix is not None and problem.mask.dense is None


def _reads_as_causal(mask: Mask) -> bool:
    """An array is first tried as causal documents. A window is for causal ones alone."""
    return mask.causal or (mask.dense is not None and not mask.window)


def _has_only_lengths(mask: Mask) -> bool:
    """Each row's keys then start at 0, so a packed call and its workspace would go unused."""
    return masks.parts(mask) - {"causal", "window", "q_padding"} == {"kv_lengths"}


def _has_harmless_padding(share: Share) -> Array | bool:
    """cuDNN may multiply unused keys by 0. Reading them takes no memory, as zeroing them would."""
    if (unused := analysis.unused_keys(share.mask, share.operands.extent)) is None:
        return True

    def is_moderate(keys: Array) -> Array:
        is_used = ~unused[:, 0, :, None, None]  # a mask that differs by head goes in as a bias
        return jnp.all((jnp.abs(keys.astype(jnp.float32)) < _HARMLESS) | is_used)

    return is_moderate(share.operands.key) & is_moderate(share.operands.value)


def _with_flags(problem: Problem, words: str) -> str:
    mask = problem.mask
    flag = "" if not mask.causal else "window" if mask.window else "causal"
    return f"{flag} {words}".strip()


def _has_a_flag_for_the_window(problem: Problem) -> bool:
    mask = problem.mask
    looks_only_back = mask.causal and mask.prefix is None
    return mask.window is None or (looks_only_back and problem.q_len <= problem.kv_len)


def _window_refusal(problem: Problem) -> Refusal:
    if problem.q_len > problem.kv_len:
        return Refusal("its window needs at least as many keys as queries")
    remedy = "use a window of (left, 0)"
    return Refusal("its window must be causal", remedy, changes_maths=True, about="window")
