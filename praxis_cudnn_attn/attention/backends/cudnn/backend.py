"""What cuDNN's flash attention takes, and the branches by which a mask reaches it."""

import dataclasses
from collections.abc import Iterator

import jax.numpy as jnp

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.backends import base
from praxis_cudnn_attn.attention.backends.base import Branch
from praxis_cudnn_attn.attention.backends.cudnn import (
    bias,
    handler,
    packed,
    public_call,
    rows,
    workspace,
)
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.types import Problem, Refusal
from praxis_cudnn_attn.compat.private import LOAD_ERRORS

# The branches' labels. That for rows of one document has none.
PACKED, WITH_A_BIAS, AFTER_A_CACHE = "packed", "with a dense bias", "after a cache"

_AMPERE, _HOPPER = (8, 0), (9, 0)
_OLDEST_VERSION = 91002  # cuDNN's own frontend refuses attention on 9.10.0 and 9.10.1
_DETERMINISTIC_ON_BLACKWELL = 91800


class Cudnn(base.Backend):
    name = "cudnn"
    platform = "cuda"
    dtypes = ("bfloat16", "float16")
    features = frozenset({"bias", "logit_cap"})
    mask_parts = base.POSITIONS | base.DOCUMENTS | {"dense"}

    def limits(self, problem: Problem) -> Iterator[Refusal]:
        capability, version = problem.target.capability, problem.target.cudnn_version
        if capability < _AMPERE:
            yield base.wrong_device(problem, "an NVIDIA GPU, Ampere or newer")
            return
        yield from base.head_limit(problem, 256 if capability[0] == _HOPPER[0] else 128)
        is_old = version is not None and version < _DETERMINISTIC_ON_BLACKWELL
        if capability[0] == 10 and workspace.is_deterministic() and (problem.has_bias or is_old):
            what = "bias gradient" if problem.has_bias else "backward pass before 9.18"
            reason = f"on Blackwell it has no deterministic {what}"
            yield Refusal(reason, "drop XLA's determinism flags")
        if refusal := _library_fault(problem):
            yield refusal
            return
        if _needs_a_bias(problem):
            yield from _limits_of_a_bias(problem)
        if not _is_capped(problem):
            yield from public_call.refusals(problem, _needs_statistics_for(problem))
        elif problem.batch > packed.GRID_LIMIT:
            yield Refusal(f"with a cap it takes at most {packed.GRID_LIMIT:,} rows")
        elif refusal := handler.refusal(problem.target):
            yield refusal

    def branches(self, problem: Problem) -> Iterator[Branch]:
        mask = problem.mask
        if _needs_a_bias(problem):
            yield _with_a_bias(problem, "dense bias")
            return
        if mask.prefix is not None and mask.dense is None:
            refusal = Refusal("it has no flag for a prefix", about="choice")
            yield dataclasses.replace(_whole_rows(problem), refusal=refusal)
            return
        if _follows_a_cache(problem):
            yield _after_a_cache(problem)
        yield _whole_rows(problem)
        if _has_no_arrays(mask) or _has_only_lengths(mask):
            return
        if mask.dense is not None:  # most batches then pay nothing for what an array might hold
            yield dataclasses.replace(
                _packed(problem),
                kernel=packed.gapless_kernel,
                fits=packed.gapless_fits,
                is_gapless=True,
            )
        yield _packed(problem)
        if mask.dense is not None and not mask.window:
            # An array does not say whether its documents are causal, so it is read in both ways.
            yield dataclasses.replace(
                _packed(problem), kernel=packed.bidirectional_kernel, fits=packed.bidirectional_fits
            )
        if mask.dense is not None and not problem.formula.logit_cap:
            yield _with_a_bias(problem, "a dense bias if the mask is not made of documents")


BACKEND = Cudnn()


def _whole_rows(problem: Problem) -> Branch:
    if _has_no_arrays(problem.mask):
        words = _with_flags(problem, "") or "no mask"
        return Branch("cudnn", rows.kernel, words=_with_caveats(problem, words))
    layout = "lengths" if _has_only_lengths(problem.mask) else "one document a row"
    words = _with_flags(problem, layout)
    return Branch(
        "cudnn",
        rows.kernel,
        rows.fits,
        words=_with_caveats(problem, words),
        most_documents=1,
        is_gapless=not masks.parts(problem.mask) & rows.PADDINGS,
    )


def _packed(problem: Problem) -> Branch:
    slots = packed.slots(problem, problem.batch)
    words = _with_flags(problem, f"packed, up to {slots} documents")
    return Branch(
        "cudnn",
        packed.kernel,
        packed.fits,
        label=PACKED,
        words=_with_caveats(problem, words),
        most_documents=packed.slots_a_row(problem),
        refusal=packed.refusal(problem),
        is_built_early=True,  # XLA then makes the table of slots once for both passes
    )


def _with_a_bias(problem: Problem, words: str) -> Branch:
    is_always_exact = not problem.has_bias and problem.dtype != jnp.float16
    fits = None if is_always_exact else bias.fits
    return Branch("cudnn", bias.kernel, fits, WITH_A_BIAS, _with_caveats(problem, words))


def _after_a_cache(problem: Problem) -> Branch:
    words = f"one call for the first {problem.known_offset} keys, and a causal one for the rest"
    return Branch(
        "cudnn",
        rows.after_a_cache,
        rows.has_an_offset,
        AFTER_A_CACHE,
        _with_caveats(problem, words),
    )


def _follows_a_cache(problem: Problem) -> bool:
    """Whether it is causal with a known offset, so that every query sees all of the first keys."""
    offset, mask = problem.known_offset, problem.mask
    is_simple = masks.parts(mask) <= base.DOCUMENTS | {"causal", "q_offset"}
    is_within = offset is not None and 0 < offset < problem.kv_len
    return is_within and mask.causal and is_simple and not problem.has_bias


def _needs_a_bias(problem: Problem) -> bool:
    """Whether the call has a bias, or a mask that cuDNN's flags and lengths cannot say."""
    if _follows_a_cache(problem):
        return False
    mask = problem.mask
    differs_by_head = mask.dense is not None and mask.dense.shape[1] > 1
    has_flags = mask.q_offset is None and _has_a_flag_for_the_window(problem)
    return problem.has_bias or differs_by_head or not has_flags


def _has_a_flag_for_the_window(problem: Problem) -> bool:
    mask = problem.mask
    looks_only_back = mask.causal and mask.prefix is None
    return mask.window is None or (looks_only_back and problem.q_len <= problem.kv_len)


def _has_no_arrays(mask: Mask) -> bool:
    """An offset does not count, since `rows.after_a_cache` takes it away."""
    return masks.arrays(mask).keys() <= {"q_offset"}


def _has_only_lengths(mask: Mask) -> bool:
    """Each row's keys then start at 0, so a packed call and its workspace would go unused."""
    return masks.parts(mask) - {"causal", "window", "q_padding"} == {"kv_lengths"}


def _is_capped(problem: Problem) -> bool:
    """Whether even whole rows need the handler. Beside a bias, a cap is refused."""
    return bool(problem.formula.logit_cap) and not _needs_a_bias(problem)


def _limits_of_a_bias(problem: Problem) -> Iterator[Refusal]:
    if problem.has_bias or problem.mask.dense is not None:
        if cap := problem.formula.logit_cap:
            reason = f"it cannot cap logits that have a T×S bias, and the model's cap is {cap:g}"
            yield Refusal(reason, "pass logit_cap=None", changes_maths=True, about="logit_cap")
        return
    # Any mask can be a bias, but one is built only where a T×S array exists already.
    yield from base.no_query_offset(problem)
    if _has_a_flag_for_the_window(problem):
        return
    if problem.q_len > problem.kv_len:
        yield Refusal("its window needs at least as many keys as queries")
    else:
        remedy = "use a window of (left, 0)"
        yield Refusal("its window must be causal", remedy, changes_maths=True, about="window")


def _needs_statistics_for(problem: Problem) -> str | None:
    """What it is that joins a call's result to another by their log-sum-exps."""
    if problem.formula.has_extra_logit:
        return "the extra logit"
    if problem.formula.returns_lse:
        return "return_residual"
    if problem.on_ring:
        return "a ring of devices"
    return "an offset" if _follows_a_cache(problem) else None


def _library_fault(problem: Problem) -> Refusal | None:
    version = problem.target.cudnn_version
    if version is not None and version < _OLDEST_VERSION:
        return base.not_installed(
            f"version {version} has known faults", "install cuDNN 9.10.2 or newer"
        )
    try:
        public_call.shares_statistics(problem.target)
    except LOAD_ERRORS as error:
        return base.not_installed(
            f"JAX cannot load it ({error})", "install the cuda12 or cuda13 extra"
        )
    return None


def fault_under_determinism(problem: Problem) -> str | None:
    """What goes wrong with this call if XLA's determinism flags are set."""
    if not workspace.is_deterministic():
        return None
    if not _is_capped(problem):
        # XLA marks only the first of them as deterministic, and then finds no graph for the others.
        # https://github.com/openxla/xla/pull/46500 would mend it.
        return "under its determinism flags, XLA fails on two like backward calls of cuDNN"
    if workspace.is_quadratic(problem.target.capability):
        return "under XLA's determinism flags its backward pass keeps a T×S array"
    return None


def _with_flags(problem: Problem, words: str) -> str:
    if not problem.mask.causal:
        return words
    flag = "window" if problem.mask.window else "causal"
    return f"{flag} {words}".strip()


def _with_caveats(problem: Problem, words: str) -> tuple[str, ...]:
    caveats = [fault_under_determinism(problem)]
    if not _is_capped(problem):
        caveats.append(public_call.caveat(problem.target))
    return words, *filter(None, caveats)
