"""The Triton backend: which calls it takes, and which programs each of its two passes launches."""

import dataclasses
import functools
import importlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from packaging.version import Version

from praxis_cudnn_attn.attention.backends import base
from praxis_cudnn_attn.attention.backends.triton import launch, schedule, translate
from praxis_cudnn_attn.attention.backends.triton.call import Call, triton_function
from praxis_cudnn_attn.attention.backends.triton.launch import TooLargeError
from praxis_cudnn_attn.attention.backends.triton.scalars import UnsupportedError
from praxis_cudnn_attn.attention.backends.triton.spec import Spec, next_power_of_two
from praxis_cudnn_attn.attention.backends.triton.translate import Site
from praxis_cudnn_attn.attention.common.meshes import CHECK_VARIANCE
from praxis_cudnn_attn.attention.functions.pairwise import Term
from praxis_cudnn_attn.attention.kernels import (
    Kernel,
    OutsideVarianceChecks,
    merge,
    per_query,
    sum_like,
)
from praxis_cudnn_attn.attention.kv_cache import Tokens
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.masks.analysis import Analysis
from praxis_cudnn_attn.attention.target import BLACKWELL, HOPPER
from praxis_cudnn_attn.attention.tuning.file import Tiling, Tilings
from praxis_cudnn_attn.attention.types import (
    Grads,
    LogSumExp,
    Operands,
    Problem,
    Refusal,
    Result,
    Saved,
)
from praxis_cudnn_attn.compat.private import LOAD_ERRORS

# Older versions of Triton leave out barriers before the tensor cores' instructions.
_OLDEST_FOR_BLACKWELL = Version("3.7")
# From this version on, Triton's own choice of PTX is too new for CUDA 12 on every chip.
_WRITES_NEWER_PTX = Version("3.9")

_LARGEST_HEAD = 256
# A latent cache's head may be larger, since it is loaded in two parts.
_LARGEST_LATENT_VALUE = 512
_LARGEST_LATENT_REST = 128

# The most memory that the outputs of a forward pass's splits may take together.
_BYTES_OF_SPLITS = 2**24
# Up to this size, each program sums a table's gradient for itself, and results repeat exactly.
_SMALL_TABLE = 1024
# A table by distance in three dimensions has up to this many entries for each query and key. In a
# larger table, few logits share an entry.
_ENTRIES_PER_POSITION = 4


class Triton(base.Backend):
    """The backend that runs this package's own kernel on an NVIDIA GPU."""

    name = "triton"
    platform = "cuda"
    dtypes = ("bfloat16", "float16", "float32")
    features = frozenset(
        {"bias", "functions", "logit_cap", "dropout", "value_size", "cache", "max_logit"}
    )
    mask_parts = base.POSITIONS | base.DOCUMENTS | {"dense"}
    private_imports = (*launch.PRIVATE_IMPORTS, CHECK_VARIANCE)

    def limits(self, problem: Problem) -> Iterator[Refusal]:
        if problem.target.capability not in launch.SHARED_MEMORY_KIB:
            known = ", ".join(f"{major}.{minor}" for major, minor in launch.SHARED_MEMORY_KIB)
            yield base.wrong_device(problem, f"a GPU of one of the compute capabilities {known}")
            return
        if not _is_latent_and_fits(problem):
            yield from base.head_limit(problem, _LARGEST_HEAD)
        yield from _function_refusals(problem)
        yield from _installation_refusals(problem.target.capability)

    def branches(self, problem: Problem) -> list[base.Branch]:
        words = "only the tiles that the mask leaves alive"
        if problem.is_decoding:
            words = "decoding: only the live keys, split among programs"
        return [base.Branch(self.name, _build_kernel, words=(words,))]


BACKEND = Triton()


def _is_latent_and_fits(problem: Problem) -> bool:
    """Returns whether the keys are a latent cache, and each of their two parts fits in a tile."""
    return (
        problem.serving.is_latent
        and problem.value_size <= _LARGEST_LATENT_VALUE
        and problem.head_dim - problem.value_size <= _LARGEST_LATENT_REST
    )


def _function_refusals(problem: Problem) -> Iterator[Refusal]:
    """Yields a refusal for each of the call's functions that cannot be translated to Triton."""
    for function in (problem.formula.score_function, problem.formula.mask_function):
        if function is None:
            continue
        try:
            translate.to_triton(function)
        except UnsupportedError as error:
            yield Refusal(f"its kernel cannot take {error}", "write the function without that")


def _installation_refusals(capability: tuple[int, int]) -> Iterator[Refusal]:
    """Yields the reasons why the installed Triton and jax-triton cannot serve this chip."""
    try:
        launch.library()
    except LOAD_ERRORS as error:
        reason = f"jax-triton does not load ({error})"
        yield base.not_installed(reason, "install the cuda12 or cuda13 extra")
        return

    version = Version(importlib.import_module("triton").__version__)
    if capability[0] == BLACKWELL and version < _OLDEST_FOR_BLACKWELL:
        reason = f"Triton {version} has a race on Blackwell"
        yield base.not_installed(reason, f"install Triton {_OLDEST_FOR_BLACKWELL} or newer")

    needs_options = capability[0] >= BLACKWELL or version >= _WRITES_NEWER_PTX
    if needs_options and not launch.takes_compiler_options():
        reason = f"with this jax-triton, Triton {version} may write a PTX that JAX cannot read"
        yield base.not_installed(reason, "install jax-triton 0.4.1")


def _build_kernel(share: base.Share) -> Kernel:
    tilings = share.tuned.tilings
    assert tilings, "The file for any GPU covers every call that the kernel takes."

    def build(arrays: tuple[Mask, Analysis]) -> Kernel:
        mask, analysis = arrays
        return TritonKernel(share.problem, mask, analysis, tilings, share.tuned.origin)

    return OutsideVarianceChecks(build, (share.mask, share.analysis))


@dataclasses.dataclass
class TritonKernel(Kernel):
    """Both passes of attention, as launches of the programs in `passes`.

    The *main* programs are the three that `Tilings` names. Any program for the gradient of a bias
    or a term derives its tiles from theirs.
    """

    problem: Problem
    mask: Mask
    analysis: Analysis
    tilings: Tilings
    # Where a user's tilings come from. It is empty for built-in ones, which may shrink to fit.
    origin: str = ""

    def forward(self, operands: Operands) -> Result:
        return self._run_main(self.call(operands), "forward", _forward)

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        call = self.call(operands, saved)
        d_query = self._run_main(call, "query_gradient", _query_gradient)
        d_key, d_value = self._run_main(call, "key_gradients", _key_gradients)

        d_bias = None
        if operands.bias is not None:
            small = _small_tiling(self.tilings.query_gradient)
            square = small._replace(own=small.step)
            d_bias = _shrink_to_fit(functools.partial(_bias_gradient, call), square)

        d_terms: Any = tuple(self._term_gradients(call))
        delta = None
        if operands.delta is not None:
            small = _small_tiling(self.tilings.query_gradient)
            delta = _shrink_to_fit(functools.partial(_exact_delta, call), small)
        return Grads(d_query, d_key, d_value, d_bias, d_terms, delta=delta)

    def visited_logits(self, operands: Operands) -> dict[str, Array]:
        """Returns how many logits each main program computes, for one head."""
        call = self.call(operands)

        def count_logits(spec: Spec) -> Array:
            is_visited = schedule.visited_tiles(self.mask, self.analysis, spec, call.cells)
            tiles_per_stack = is_visited.sum(axis=(0, 2, 3), dtype=jnp.float32).mean()
            return tiles_per_stack * min(spec.own / spec.stacked, spec.q_len) * spec.step

        names = ["forward"] if self.problem.has_cache else Tilings._fields
        return {name: count_logits(self.main_spec(call, name)) for name in names}

    def main_spec(self, call: Call, name: str, tiling: Tiling | None = None) -> Spec:
        """Returns the constants of the main program of this name, by default for its own tiling."""
        if tiling is None:
            tiling = getattr(self.tilings, name)
        by_keys = name == "key_gradients"
        spec = call.spec(tiling, by_keys=by_keys, stacks_heads=True)

        splits = 1
        if by_keys:  # few key heads make few programs, each with the work of a whole group
            splits = min(spec.splits_to_fill_the_chip, spec.stacked)
        elif name == "forward" and (spec.is_decoding or spec.is_mixed):
            splits = _forward_splits(call, spec)
        return dataclasses.replace(spec, splits=splits)

    def call(self, operands: Operands, saved: Saved | None = None) -> Call:
        """Returns the `Call` for a forward pass, or with `saved` for a backward pass."""
        forward, by_queries, by_keys = self.tilings
        group = operands.query.shape[2] // operands.kv_heads
        fewest_queries = min(forward.own, by_queries.own, by_keys.step) // group
        small = _small_tiling(by_queries)
        fewest_keys = min(forward.step, by_queries.step, by_keys.own, small.step)
        smallest_tile = fewest_queries, fewest_keys
        return Call(self.problem, self.mask, self.analysis, operands, saved, smallest_tile)

    def _run_main[T](self, call: Call, name: str, run: Callable[[Call, Spec], T]) -> T:
        """Calls `run` with the spec of the main program of this name.

        If the program is too large for the chip, a built-in tiling shrinks, and a user's raises.
        """

        def run_with(tiling: Tiling) -> T:
            return run(call, self.main_spec(call, name, tiling))

        tiling = getattr(self.tilings, name)
        if not self.origin:
            return _shrink_to_fit(run_with, tiling)
        try:
            return run_with(tiling)
        except TooLargeError as error:
            remedy = "Give it smaller tiles or fewer stages, or run `tune` on this call"
            raise TooLargeError(f"With {self.origin}, {error}. {remedy}.") from None

    def _term_gradients(self, call: Call) -> Iterator[Array | None]:
        """Yields the gradient of each term of the score function, or None if it is not a float.

        Each site has a program of its own, which the compiler drops if nothing needs it.
        """
        function = self.problem.formula.score_function
        sites = translate.to_triton(function).sites if function else {}
        for number, term in enumerate(call.operands.differentiable.score_terms):
            if term is None:
                yield None
                continue
            total = jnp.zeros_like(term, jnp.float32)
            for site, source in sites.items():
                if site.term == number:
                    run = functools.partial(_site_gradient, call, site, source)
                    total += _shrink_to_fit(run, self._site_tiling(site, term))
            yield total.astype(term.dtype)

    def _site_tiling(self, site: Site, term: Term) -> Tiling:
        """Returns the tiling of the program for one site's gradient."""
        tiling = _small_tiling(self.tilings.query_gradient)
        # A square tile has the fewest diagonals to sum for each logit. But it would spill registers
        # on other chips, or beside the atomics of a large table.
        is_small_table = not site.fixed_indices and _table_size(term) <= _SMALL_TABLE
        if is_small_table and self.problem.target.capability[0] == HOPPER:
            return tiling._replace(step=tiling.own)
        return tiling


def _small_tiling(tiling: Tiling) -> Tiling:
    """Derives a modest tiling, for the programs that no tuning file sets."""
    return Tiling(min(tiling.own, 64), min(tiling.step, 32), warps=4, stages=1)


def _shrink_to_fit[T](run: Callable[[Tiling], T], tiling: Tiling) -> T:
    """Calls `run` with ever smaller tilings, until its program fits the chip's shared memory."""
    try:
        return run(tiling)
    except TooLargeError as error:
        smaller = tiling.smaller()
        if smaller is None:
            remedy = "Use backend='blockwise'"
            raise TooLargeError(f"Even with its smallest tiles, {error}. {remedy}.") from None
    return _shrink_to_fit(run, smaller)


def _forward_splits(call: Call, spec: Spec) -> int:
    """Returns how many programs share each sweep, in a step of decoding or a mixed batch.

    It is a power of two, because `_forward` merges one half of the results with the other.
    """
    if spec.is_mixed:  # the rows' lengths are not known, so each counts as if it had one query
        wanted = dataclasses.replace(spec, q_len=1, is_mixed=False).splits_to_fill_the_chip
    else:
        wanted = spec.splits_to_fill_the_chip

    bytes_per_split = 4 * math.prod(call.operands.query.shape[:3]) * spec.value_dim
    most = max(_BYTES_OF_SPLITS // bytes_per_split, 1)
    most = 1 << (most.bit_length() - 1)  # rounded down to a power of two
    return min(next_power_of_two(wanted), most)


def _forward(call: Call, spec: Spec) -> Result:
    """Runs the forward program, and merges the results of its splits."""
    query = call.operands.query
    batch, q_len, heads, _ = query.shape
    rows = spec.splits * batch
    out_dtype = query.dtype if spec.splits == 1 else jnp.float32
    out_type = ShapeDtypeStruct((rows, q_len, heads, spec.value_dim), out_dtype)
    lse_type = ShapeDtypeStruct((rows, heads, q_len), jnp.float32)
    out, peak, rest = call.run("forward", spec, [out_type, lse_type, lse_type])
    result = Result(out, LogSumExp(peak, rest))

    starts = call.operands.cache.query_starts
    if starts is not None:  # no program writes the tokens that belong to no row
        is_used = ~Tokens.from_starts(starts, q_len).is_unused[None, None]
        result = Result(
            jnp.where(per_query(is_used), out, 0), result.lse.keep_where(is_used, -jnp.inf)
        )

    while len(result.out) > batch:
        first_half = result.map(lambda array, _: jnp.split(array, 2)[0])
        second_half = result.map(lambda array, _: jnp.split(array, 2)[1])
        result = merge(first_half, second_half)
    return result._replace(out=result.out.astype(query.dtype))


def _query_gradient(call: Call, spec: Spec) -> Array:
    (d_query,) = call.run("query_gradient", spec, [call.operands.query])
    return d_query


def _key_gradients(call: Call, spec: Spec) -> list[Array]:
    """Returns the gradients of the keys and of the values, summed over the program's splits."""
    arrays = [call.operands.key, call.operands.value]
    if spec.splits == 1:
        return call.run("key_gradients", spec, arrays)
    share_types = [ShapeDtypeStruct((spec.splits, *array.shape), jnp.float32) for array in arrays]
    shares = call.run("key_gradients", spec, share_types)
    return [
        share.sum(axis=0).astype(array.dtype) for share, array in zip(shares, arrays, strict=True)
    ]


def _bias_gradient(call: Call, tiling: Tiling) -> Array:
    spec = call.spec(tiling)
    bias_tiles = spec.q_tiles * spec.kv_tiles * spec.bias_batch * spec.bias_heads
    (d_bias,) = call.run("bias_gradient", spec, [call.operands.bias], count=bias_tiles)
    return d_bias


def _exact_delta(call: Call, tiling: Tiling) -> Array:
    (delta,) = call.run("exact_delta", call.spec(tiling), [call.operands.delta])
    return delta


def _site_gradient(call: Call, site: Site, source: str, tiling: Tiling) -> Array:
    """Returns the part of a term's gradient that arises at one site, in float32.

    `source` is the site's entry in `Translation.sites`. `passes.term_gradient` describes the
    program's result for each way of summing.
    """
    term = call.operands.score_terms[site.term]
    batch, _, heads, _ = call.operands.query.shape
    size = _table_size(term)
    gradient = jnp.zeros((*term.shape[:4], size), jnp.float32)  # with the table as one axis

    # The sums for a term that differs by key are made by a program that holds keys.
    by_keys = bool(site.fixed_indices) and term.shape[3] > 1
    spec = call.spec(tiling, by_keys=by_keys)
    spec = dataclasses.replace(
        spec,
        term_pull_back=triton_function(source),
        term=spec.mask_terms + site.term,
        table_size=len(site.fixed_indices) if site.fixed_indices else size,
        sums_by=_choose_sums_by(site, term, spec),
        # What would magnify the rounding of delta would magnify that of the sums too.
        sums_finely=call.operands.query.dtype == jnp.float32 or call.operands.delta is not None,
    )

    if spec.sums_by == "position":
        sums_type = ShapeDtypeStruct((batch, heads, spec.table_size, spec.own_len), jnp.float32)
        (sums,) = call.run("term_gradient", spec, [sums_type])
        other_axis = 2 if by_keys else 3
        sums = jnp.expand_dims(sums.swapaxes(2, 3), other_axis)
        sums = sum_like(sums, gradient[..., : spec.table_size])
        gradient = gradient.at[..., np.array(site.fixed_indices)].set(sums, unique_indices=True)
    elif spec.sums_by == "program":
        shape = batch, heads, spec.own_tiles, 1, spec.table_rows * spec.table_columns
        (tables,) = call.run("term_gradient", spec, [ShapeDtypeStruct(shape, jnp.float32)])
        gradient = sum_like(tables[..., :size], gradient)
    else:
        (gradient,) = call.run("term_gradient", spec, [gradient])
    return gradient.reshape(term.shape)


def _choose_sums_by(site: Site, term: Term, spec: Spec) -> str:
    """Chooses how a site's gradient is summed, among the ways of `passes.term_gradient`."""
    if site.fixed_indices:
        return "position"
    if term.shape[2:4] != (1, 1):  # each query or key has a table of its own
        return "logit"
    size = _table_size(term)
    if size <= _SMALL_TABLE:
        return "program"
    # For a table with one axis the choice ignores the rows' length, so that the short rows of the
    # self-check run the same program as the job.
    if size == max(term.shape[4:]):
        return "diagonal"
    return "diagonal" if size <= _ENTRIES_PER_POSITION * (spec.q_len + spec.kv_len) else "logit"


def _table_size(term: Term) -> int:
    """Returns how many entries a term's table has. It is 1 for a term with no table."""
    return math.prod(term.shape[4:])
