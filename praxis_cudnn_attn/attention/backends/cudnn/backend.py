"""Says which problems cuDNN's flash attention takes, and by which branches a mask reaches it."""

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
from praxis_cudnn_attn.attention.target import BLACKWELL, HOPPER
from praxis_cudnn_attn.attention.types import Problem, Refusal
from praxis_cudnn_attn.compat.private import LOAD_ERRORS

# The branches' labels. The branch for rows of one document has none.
PACKED = "packed"
WITH_A_BIAS = "with a dense bias"
AFTER_A_CACHE = "after a cache"

# The major number of each generation's compute capability.
_AMPERE = 8

# Versions of cuDNN, as 91002 for 9.10.2.
_OLDEST_VERSION = 91002  # cuDNN's own frontend refuses attention on 9.10.0 and 9.10.1
_OLDEST_DETERMINISTIC_ON_BLACKWELL = 91800


class Cudnn(base.Backend):
    """cuDNN's flash attention, for 16-bit inputs on NVIDIA GPUs from Ampere on."""

    name = "cudnn"
    platform = "cuda"
    dtypes = ("bfloat16", "float16")
    features = frozenset({"bias", "logit_cap"})
    mask_parts = base.POSITIONS | base.DOCUMENTS | {"dense"}

    def limits(self, problem: Problem) -> Iterator[Refusal]:
        generation = problem.target.capability[0]
        if generation < _AMPERE:
            yield base.wrong_device(problem, "an NVIDIA GPU, Ampere or newer")
            return
        yield from base.head_limit(problem, 256 if generation == HOPPER else 128)
        if generation == BLACKWELL and workspace.is_deterministic():
            yield from _limits_of_determinism_on_blackwell(problem)

        library_refusal = _library_refusal(problem)
        if library_refusal:
            yield library_refusal
            return

        if _needs_a_bias(problem):
            yield from _limits_of_a_bias(problem)
        if _is_capped(problem):
            yield from _limits_of_a_cap(problem)
        else:
            yield from public_call.refusals(problem, _feature_that_needs_lse(problem))

    def branches(self, problem: Problem) -> Iterator[Branch]:
        """Yields the branches that this mask could need, the cheapest first."""
        mask = problem.mask
        if _needs_a_bias(problem):
            yield _bias_branch(problem, "dense bias")
            return
        if mask.prefix is not None and mask.dense is None:
            refusal = Refusal("it has no flag for a prefix", about="choice")
            yield dataclasses.replace(_rows_branch(problem), refusal=refusal)
            return

        if _follows_a_cache(problem):
            yield _after_a_cache_branch(problem)
        yield _rows_branch(problem)

        if mask.dense is not None:
            yield from _branches_for_a_dense_mask(problem)
        elif not (_has_no_arrays(mask) or _has_only_lengths(mask)):
            yield _packed_branch(problem)


BACKEND = Cudnn()


def _rows_branch(problem: Problem) -> Branch:
    """Returns the branch for batches in which each row is one document."""
    mask = problem.mask
    if _has_no_arrays(mask):
        description = _describe_mask(problem, layout="") or "no mask"
        return Branch("cudnn", rows.kernel, words=_with_caveats(problem, description))

    layout = "lengths" if _has_only_lengths(mask) else "one document a row"
    return Branch(
        "cudnn",
        kernel=rows.kernel,
        fits=rows.fits,
        words=_with_caveats(problem, _describe_mask(problem, layout)),
        most_documents=1,
        has_no_empty_query=not rows.has_padding(mask),
    )


def _packed_branch(problem: Problem) -> Branch:
    """Returns the branch for batches whose rows hold several documents."""
    slot_count = packed.total_slots(problem, problem.batch)
    description = _describe_mask(problem, f"packed, up to {slot_count} documents")
    return Branch(
        "cudnn",
        kernel=packed.kernel,
        fits=packed.fits,
        label=PACKED,
        words=_with_caveats(problem, description),
        most_documents=packed.slots_per_row(problem),
        refusal=packed.refusal(problem),
        is_built_early=True,  # XLA then makes the table of slots once for both passes
    )


def _branches_for_a_dense_mask(problem: Problem) -> Iterator[Branch]:
    """Yields the ways to run a dense mask whose rows are not one document each."""
    packed_branch = _packed_branch(problem)

    # An array may leave queries or keys out, and zeroing their results takes extra passes. Most
    # batches leave none out, so they get a branch without those passes.
    yield dataclasses.replace(
        packed_branch,
        kernel=packed.gapless_kernel,
        fits=packed.gapless_fits,
        has_no_empty_query=True,
    )
    yield packed_branch

    if not problem.mask.window:
        # An array does not say whether its documents are causal, so it is read in both ways.
        yield dataclasses.replace(
            packed_branch, kernel=packed.bidirectional_kernel, fits=packed.bidirectional_fits
        )
    if not problem.formula.logit_cap:
        yield _bias_branch(problem, "a dense bias if the mask is not made of documents")


def _bias_branch(problem: Problem, description: str) -> Branch:
    """Returns the branch that gives cuDNN the mask as a T×S bias."""
    is_always_exact = not problem.has_bias and problem.dtype != jnp.float16
    return Branch(
        "cudnn",
        kernel=bias.kernel,
        fits=None if is_always_exact else bias.fits,
        label=WITH_A_BIAS,
        words=_with_caveats(problem, description),
    )


def _after_a_cache_branch(problem: Problem) -> Branch:
    """Returns the branch that cuts a call with a query offset into two calls without one."""
    offset = problem.known_offset
    description = f"one call for the first {offset} keys, and a causal one for the rest"
    return Branch(
        "cudnn",
        kernel=rows.after_a_cache_kernel,
        fits=rows.after_a_cache_fits,
        label=AFTER_A_CACHE,
        words=_with_caveats(problem, description),
    )


def _follows_a_cache(problem: Problem) -> bool:
    """Whether the call is causal with a known offset, so that it can be cut in two at that key."""
    mask = problem.mask
    offset = problem.known_offset
    has_only_simple_parts = masks.parts(mask) <= base.DOCUMENTS | {"causal", "q_offset"}
    is_among_the_keys = offset is not None and 0 < offset < problem.kv_len
    return is_among_the_keys and mask.causal and has_only_simple_parts and not problem.has_bias


def _needs_a_bias(problem: Problem) -> bool:
    """Whether the call has a bias, or a mask that cuDNN's flags and lengths cannot express."""
    if _follows_a_cache(problem):
        return False
    mask = problem.mask
    differs_by_head = mask.dense is not None and mask.dense.shape[1] > 1
    flags_suffice = mask.q_offset is None and _has_a_flag_for_the_window(problem)
    return problem.has_bias or differs_by_head or not flags_suffice


def _has_a_flag_for_the_window(problem: Problem) -> bool:
    """Whether the mask has no window, or one that cuDNN's flag can express."""
    mask = problem.mask
    if mask.window is None:
        return True
    looks_only_back = mask.causal and mask.prefix is None
    return looks_only_back and problem.q_len <= problem.kv_len


def _has_no_arrays(mask: Mask) -> bool:
    """Whether the mask has no array but an offset, which `rows.after_a_cache_kernel` removes."""
    return masks.arrays(mask).keys() <= {"q_offset"}


def _has_only_lengths(mask: Mask) -> bool:
    """Whether the mask has `kv_lengths`, and no other array but the queries' padding.

    Each row's keys then start at 0, so a packed call and its workspace would go unused.
    """
    return masks.parts(mask) - {"causal", "window", "q_padding"} == {"kv_lengths"}


def _is_capped(problem: Problem) -> bool:
    """Whether cuDNN is to cap the logits, so that even whole rows need the handler.

    A call that needs a bias does not count, since its cap is refused.
    """
    return bool(problem.formula.logit_cap) and not _needs_a_bias(problem)


def _limits_of_determinism_on_blackwell(problem: Problem) -> Iterator[Refusal]:
    """Yields a refusal if cuDNN has no deterministic backward pass for this call on Blackwell."""
    version = problem.target.cudnn_version
    is_too_old = version is not None and version < _OLDEST_DETERMINISTIC_ON_BLACKWELL
    if problem.has_bias or is_too_old:
        missing = "bias gradient" if problem.has_bias else "backward pass before 9.18"
        reason = f"on Blackwell it has no deterministic {missing}"
        yield Refusal(reason, "drop XLA's determinism flags")


def _limits_of_a_bias(problem: Problem) -> Iterator[Refusal]:
    """Yields the refusals for a call that could reach cuDNN only with a T×S bias."""
    if problem.has_bias or problem.mask.dense is not None:
        cap = problem.formula.logit_cap
        if cap:
            reason = f"it cannot cap logits that have a T×S bias, and the model's cap is {cap:g}"
            yield Refusal(reason, "pass logit_cap=None", changes_maths=True, about="logit_cap")
        return

    # Any mask can be a bias, but one is built only where a T×S array exists already. So this call
    # is refused, for whichever part of its mask has no flag.
    yield from base.no_query_offset(problem)
    if _has_a_flag_for_the_window(problem):
        return
    if problem.q_len > problem.kv_len:
        yield Refusal("its window needs at least as many keys as queries")
    else:
        remedy = "use a window of (left, 0)"
        yield Refusal("its window must be causal", remedy, changes_maths=True, about="window")


def _limits_of_a_cap(problem: Problem) -> Iterator[Refusal]:
    """Yields a refusal if the handler, which every capped call needs, cannot take this one."""
    if problem.batch > packed.GRID_LIMIT:
        yield Refusal(f"with a cap it takes at most {packed.GRID_LIMIT:,} rows")
        return
    refusal = handler.refusal(problem.target)
    if refusal:
        yield refusal


def _feature_that_needs_lse(problem: Problem) -> str | None:
    """Names the feature of this call that needs cuDNN's true log-sum-exp, or returns None."""
    if problem.formula.has_extra_logit:
        return "the extra logit"
    if problem.formula.returns_lse:
        return "return_residual"
    if problem.on_ring:
        return "a ring of devices"
    if _follows_a_cache(problem):
        return "an offset"
    return None


def _library_refusal(problem: Problem) -> Refusal | None:
    """Returns a refusal if cuDNN is too old, or if JAX cannot load it."""
    version = problem.target.cudnn_version
    if version is not None and version < _OLDEST_VERSION:
        return base.not_installed(
            f"version {version} has known faults", "install cuDNN 9.10.2 or newer"
        )
    try:
        public_call.shares_statistics(problem.target)  # it traces a call, which loads the library
    except LOAD_ERRORS as error:
        return base.not_installed(
            f"JAX cannot load it ({error})", "install the cuda12 or cuda13 extra"
        )
    return None


def fault_under_determinism(problem: Problem) -> str | None:
    """Says what goes wrong with this call under XLA's determinism flags.

    Returns None if those flags are not set, or if they do this call no harm.
    """
    if not workspace.is_deterministic():
        return None
    if not _is_capped(problem):
        # Of several identical backward calls, XLA marks only the first as deterministic, and then
        # finds no graph for the others. https://github.com/openxla/xla/pull/46500 would mend it.
        return "under its determinism flags, XLA fails on two like backward calls of cuDNN"
    if workspace.is_quadratic(problem.target.capability):
        return "under XLA's determinism flags its backward pass keeps a T×S array"
    return None


def _describe_mask(problem: Problem, layout: str) -> str:
    """Returns the log's phrase for the mask: cuDNN's flag, if it gets one, and then `layout`."""
    if not problem.mask.causal:
        return layout
    flag = "window" if problem.mask.window else "causal"
    return f"{flag} {layout}".strip()


def _with_caveats(problem: Problem, description: str) -> tuple[str, ...]:
    """Returns a branch's phrases for the log: `description`, and any warnings about the call."""
    caveats = [fault_under_determinism(problem)]
    if not _is_capped(problem):
        caveats.append(public_call.caveat(problem.target))
    return description, *(caveat for caveat in caveats if caveat)
