"""The Triton backend: what it takes, and which programs each of its two passes launches."""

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
from praxis_cudnn_attn.attention.backends.triton.call import Call, written_function
from praxis_cudnn_attn.attention.backends.triton.launch import TooLargeError
from praxis_cudnn_attn.attention.backends.triton.scalars import UnsupportedError
from praxis_cudnn_attn.attention.backends.triton.spec import Spec
from praxis_cudnn_attn.attention.backends.triton.translate import Site
from praxis_cudnn_attn.attention.common.meshes import CHECK_VARIANCE
from praxis_cudnn_attn.attention.functions.pairwise import Term
from praxis_cudnn_attn.attention.kernels import (
    Kernel,
    OutsideVarianceChecks,
    merge,
    per_row,
    sum_like,
)
from praxis_cudnn_attn.attention.kv_cache import Tokens
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.masks.analysis import Analysis
from praxis_cudnn_attn.attention.tuning.file import Tiling, Tilings
from praxis_cudnn_attn.attention.types import (
    ByAxes,
    Grads,
    LogSumExp,
    Operands,
    Problem,
    Refusal,
    Result,
    Saved,
)
from praxis_cudnn_attn.compat.private import LOAD_ERRORS

# Older ones leave out barriers before the tensor cores' instructions.
_OLDEST_FOR_BLACKWELL = Version("3.7")
# From this one on, Triton's own choice of PTX is too new for CUDA 12 on every chip.
_WRITES_NEWER_PTX = Version("3.9")
_LARGEST_LATENT = 512
_HOPPER = 9

# Up to this size, each program sums a table's gradient for itself, and results repeat exactly.
_SMALL_TABLE = 1024
_BYTES_OF_SPLITS = 2**24
# A table by distance in three dimensions has up to this many. A larger one has few logits an entry.
_ENTRIES_A_POSITION = 4


class Triton(base.Backend):
    name = "triton"
    platform = "cuda"
    dtypes = ("bfloat16", "float16", "float32")
    features = frozenset(
        {"bias", "functions", "logit_cap", "dropout", "value_size", "cache", "max_logit"}
    )
    mask_parts = base.POSITIONS | base.DOCUMENTS | {"dense"}
    private_imports = (*launch.PRIVATE_IMPORTS, CHECK_VARIANCE)

    def limits(self, problem: Problem) -> Iterator[Refusal]:
        capability = problem.target.capability
        if capability not in launch.CAPABILITIES:
            known = ", ".join(f"{major}.{minor}" for major, minor in launch.CAPABILITIES)
            yield base.wrong_device(problem, f"a GPU of one of the compute capabilities {known}")
            return
        is_latent = problem.serving.is_latent and problem.value_size <= _LARGEST_LATENT
        if not (is_latent and problem.head_dim - problem.value_size <= 128):
            yield from base.head_limit(problem, 256)
        for function in (problem.formula.score_function, problem.formula.mask_function):
            try:
                if function:
                    translate.translated(function)
            except UnsupportedError as error:
                yield Refusal(f"its kernel cannot take {error}", "write the function without that")
        try:
            launch.library()
        except LOAD_ERRORS as error:
            reason = f"jax-triton does not load ({error})"
            yield base.not_installed(reason, "install the cuda12 or cuda13 extra")
            return
        version = Version(importlib.import_module("triton").__version__)
        if capability[0] == 10 and version < _OLDEST_FOR_BLACKWELL:
            reason = f"Triton {version} has a race on Blackwell"
            yield base.not_installed(reason, f"install Triton {_OLDEST_FOR_BLACKWELL} or newer")
        needs_options = capability[0] >= 10 or version >= _WRITES_NEWER_PTX
        if needs_options and not launch.takes_compiler_options():
            reason = f"with this jax-triton, Triton {version} may write a PTX that JAX cannot read"
            yield base.not_installed(reason, "install jax-triton 0.4.1")

    def branches(self, problem: Problem) -> list[base.Branch]:
        words = "only the tiles that the mask leaves alive"
        if problem.is_decoding:
            words = "decoding: only the live keys, split among programs"
        return [base.Branch(self.name, _kernel, words=(words,))]


BACKEND = Triton()


def _kernel(share: base.Share) -> Kernel:
    tilings, origin = share.tuned.tilings, share.tuned.origin
    assert tilings, "The file for any GPU covers every call that the kernel takes."

    def build(arrays: tuple[Mask, Analysis]) -> Kernel:
        return TritonKernel(share.problem, *arrays, tilings, origin)

    return OutsideVarianceChecks(build, (share.mask, share.analysis))


@dataclasses.dataclass
class TritonKernel(Kernel):
    problem: Problem
    mask: Mask
    analysis: Analysis
    tilings: Tilings
    origin: str = ""  # of the tilings, unless they are built in, and so may shrink to fit the chip

    def forward(self, operands: Operands) -> Result:
        return self._main(self.call(operands), "forward", _forward)

    def backward(self, operands: Operands, saved: Saved) -> Grads:
        call = self.call(operands, saved)
        d_query = self._main(call, "query_gradient", _query_gradient)
        d_key, d_value = self._main(call, "key_gradients", _key_gradients)
        small, d_bias = _small(self.tilings.query_gradient), None
        if operands.bias is not None:
            d_bias = _shrinking(
                functools.partial(_bias_gradient, call), small._replace(own=small.step)
            )
        d_terms: Any = tuple(self._term_gradients(call))
        return Grads(d_query, d_key, d_value, d_bias, d_terms)

    def visited_logits(self, operands: Operands) -> dict[str, Array]:
        """How many logits each program computes, for one head."""
        call = self.call(operands)

        def count(spec: Spec) -> Array:
            tiles = schedule.visited(self.mask, self.analysis, spec, call.cells)
            a_stack = tiles.sum(axis=(0, 2, 3), dtype=jnp.float32).mean()
            return a_stack * min(spec.own / spec.stacked, spec.q_len) * spec.step

        names = ["forward"] if self.problem.has_cache else Tilings._fields
        return {name: count(self.main_spec(call, name)) for name in names}

    def main_spec(self, call: Call, name: str, tiling: Tiling | None = None) -> Spec:
        by_keys = name == "key_gradients"
        spec = call.spec(tiling or getattr(self.tilings, name), by_keys=by_keys, stacks_heads=True)
        wanted, splits = spec.splits_to_fill_the_chip, 1
        if by_keys:  # few key heads make few programs, each with the work of a whole group
            splits = min(wanted, spec.stacked)
        elif name == "forward" and (spec.is_decoding or spec.is_mixed):
            if spec.is_mixed:  # as if each row had one tile
                wanted = dataclasses.replace(spec, q_len=1, is_mixed=False).splits_to_fill_the_chip
            each = 4 * math.prod(call.operands.query.shape[:3]) * spec.value_dim
            # Their results are merged half with half.
            most = 1 << (max(_BYTES_OF_SPLITS // each, 1).bit_length() - 1)
            splits = min(1 << (wanted - 1).bit_length(), most)
        return dataclasses.replace(spec, splits=splits)

    def call(self, operands: Operands, saved: Saved | None = None) -> Call:
        forward, by_queries, by_keys = self.tilings
        group = operands.query.shape[2] // operands.kv_heads
        fewest_queries = min(forward.own, by_queries.own, by_keys.step) // group
        fewest_keys = min(forward.step, by_queries.step, by_keys.own, _small(by_queries).step)
        smallest_tile = fewest_queries, fewest_keys
        return Call(self.problem, self.mask, self.analysis, operands, saved, smallest_tile)

    def _main[T](self, call: Call, name: str, run: Callable[[Call, Spec], T]) -> T:
        def with_tiling(tiling: Tiling) -> T:
            return run(call, self.main_spec(call, name, tiling))

        if not self.origin:
            return _shrinking(with_tiling, getattr(self.tilings, name))
        try:
            return with_tiling(getattr(self.tilings, name))
        except TooLargeError as error:
            remedy = "Give it smaller tiles or fewer stages, or run `tune` on this call"
            raise TooLargeError(f"With {self.origin}, {error}. {remedy}.") from None

    def _term_gradients(self, call: Call) -> Iterator[Array | None]:
        """Each site has a program of its own, which the compiler drops if nothing needs it."""
        function = self.problem.formula.score_function
        sites = translate.translated(function).sites if function else {}
        for number, term in enumerate(call.operands.differentiable.score_terms):
            if term is None:
                yield None
                continue
            total = jnp.zeros_like(term, jnp.float32)
            for site in (one for one in sites if one.term == number):
                run = functools.partial(_site_gradient, call, site, sites[site])
                total += _shrinking(run, self._tiling_for(site, term))
            yield total.astype(term.dtype)

    def _tiling_for(self, site: Site, term: Term) -> Tiling:
        tiling = _small(self.tilings.query_gradient)
        # A square tile has the fewest diagonals to sum for each logit. But it would spill on other
        # chips, or beside the atomics of a large table.
        is_small = math.prod(term.shape[4:]) <= _SMALL_TABLE
        if not site.places and is_small and self.problem.target.capability[0] == _HOPPER:
            return tiling._replace(step=tiling.own)
        return tiling


def _shrinking[T](run: Callable[[Tiling], T], tiling: Tiling) -> T:
    try:
        return run(tiling)
    except TooLargeError as error:
        if (smaller := tiling.smaller()) is None:
            remedy = "Use backend='blockwise'"
            raise TooLargeError(f"Even with its smallest tiles, {error}. {remedy}.") from None
    return _shrinking(run, smaller)


def _forward(call: Call, spec: Spec) -> Result:
    (batch, q_len, heads, _), dtype = call.operands.query.shape, call.operands.query.dtype
    shape = spec.splits * batch, q_len, heads, spec.value_dim
    out = ShapeDtypeStruct(shape, dtype if spec.splits == 1 else jnp.float32)
    part = ShapeDtypeStruct((spec.splits * batch, heads, q_len), jnp.float32)
    found, peak, rest = call.run("forward", spec, [out, part, part])
    result = Result(found, LogSumExp(peak, rest))
    if (starts := call.operands.cache.query_starts) is not None:  # no program writes such tokens
        is_used = ~Tokens.of(starts, q_len).is_unused[None, None]
        result = Result(jnp.where(per_row(is_used), found, 0), result.lse.only(is_used, -jnp.inf))
    while len(result.out) > batch:
        result = merge(result.map(_half(0)), result.map(_half(1)))
    return result._replace(out=result.out.astype(dtype))


def _query_gradient(call: Call, spec: Spec) -> Array:
    return call.run("query_gradient", spec, [call.operands.query])[0]


def _key_gradients(call: Call, spec: Spec) -> list[Array]:
    arrays = [call.operands.key, call.operands.value]
    if spec.splits == 1:
        return call.run("key_gradients", spec, arrays)
    by_split = [ShapeDtypeStruct((spec.splits, *one.shape), jnp.float32) for one in arrays]
    shares = call.run("key_gradients", spec, by_split)
    return [share.sum(axis=0).astype(one.dtype) for share, one in zip(shares, arrays, strict=True)]


def _bias_gradient(call: Call, tiling: Tiling) -> Array:
    spec = call.spec(tiling)
    count = spec.q_tiles * spec.kv_tiles * spec.bias_batch * spec.bias_heads
    return call.run("bias_gradient", spec, [call.operands.bias], count=count)[0]


def _site_gradient(call: Call, site: Site, source: str, tiling: Tiling) -> Array:
    term = call.operands.score_terms[site.term]
    (batch, _, heads, _), size = call.operands.query.shape, math.prod(term.shape[4:])
    flat = jnp.zeros((*term.shape[:4], size), jnp.float32)
    by_keys = bool(site.places) and term.shape[3] > 1
    spec = call.spec(tiling, by_keys=by_keys)
    spec = dataclasses.replace(
        spec,
        term_pull_back=written_function(source),
        term=spec.mask_terms + site.term,
        table_size=len(site.places) or size,
        sums_by="position" if site.places else _sums_by(term, spec),
    )
    if spec.sums_by == "position":
        sums = ShapeDtypeStruct((batch, heads, spec.table_size, spec.own_len), jnp.float32)
        (found,) = call.run("term_gradient", spec, [sums])
        found = jnp.expand_dims(found.swapaxes(2, 3), 2 if by_keys else 3)
        found = sum_like(found, flat[..., : spec.table_size])
        flat = flat.at[..., np.array(site.places)].set(found, unique_indices=True)
    elif spec.sums_by == "program":
        shape = batch, heads, spec.own_tiles, 1, spec.table_rows * spec.table_columns
        (found,) = call.run("term_gradient", spec, [ShapeDtypeStruct(shape, jnp.float32)])
        flat = sum_like(found[..., :size], flat)
    else:
        (flat,) = call.run("term_gradient", spec, [flat])
    return flat.reshape(term.shape)


def _sums_by(term: Term, spec: Spec) -> str:
    size = math.prod(term.shape[4:])
    if term.shape[2:4] != (1, 1):
        return "logit"
    if size <= _SMALL_TABLE:
        return "program"
    # Whatever the length, so that the short rows of the self-check run the job's program.
    if size == max(term.shape[4:]):
        return "diagonal"
    return "diagonal" if size <= _ENTRIES_A_POSITION * (spec.q_len + spec.kv_len) else "logit"


def _half(which: int) -> ByAxes:
    return lambda array, _: jnp.split(array, 2)[which]


def _small(tiling: Tiling) -> Tiling:
    """For the programs that no tuning file sets."""
    return Tiling(min(tiling.own, 64), min(tiling.step, 32), warps=4, stages=1)
