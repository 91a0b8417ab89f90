"""Rewrites a pairwise function so that every value in it is one number.

A Triton program then runs it on a whole tile at once. Tables are read by *lookups* at a flat index,
and a short vector, such as a pair of coordinates, becomes its elements.

The rewriting is an interpreter of the function's jaxpr. `translate` traces that interpreter, and so
gets a jaxpr that holds only scalars.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core, source_info_util

from praxis_cudnn_attn.attention.functions import retrace
from praxis_cudnn_attn.attention.functions.pairwise import Pairwise

_LONGEST_VECTOR = 64
# Each is a load of a whole tile. With 128 of them, Triton takes many minutes to compile.
_MOST_LOOKUPS = 40

# These two primitives are only ever traced, and `translate` writes the source for them.
# LOOKUP reads the entry at a flat index from the table of the term that has this number.
LOOKUP = core.Primitive("lookup")
LOOKUP.def_abstract_eval(lambda index, *, term, dtype, is_light: jax.core.ShapedArray((), dtype))
# PLACE gives the flat index of a position in a table of this shape, plus an offset.
PLACE = core.Primitive("place")
PLACE.def_abstract_eval(lambda *starts, shape, offset: jax.core.ShapedArray((), jnp.int32))


class UnsupportedError(Exception):
    """The function has an operation that the kernel cannot take.

    The message names the operation and its line in the user's code, with any `detail` between them.
    """

    def __init__(self, equation: Any, detail: str = "") -> None:
        line = source_info_util.summarize(equation.source_info)
        super().__init__(f"`{equation.primitive.name}`{detail}, at {line}")


class Lookup(NamedTuple):
    """One read of an entry from a term's table."""

    term: int
    index: Any  # a flat index: a Python integer if it is the same for every logit, or else traced
    is_light: bool  # whether `operations.load_each` can do it, which takes no shared memory

    @property
    def is_fixed(self) -> bool:
        """Whether the index is the same for every logit."""
        return isinstance(self.index, int)


@dataclasses.dataclass
class _Vector:
    """A small array of any shape, even a scalar, whose elements are separate values.

    `ids` is a NumPy array of that shape, and `element(id)` gives an element. So moving elements
    moves only their ids, and an element of a table is not read until something needs it.
    """

    ids: Any
    element: Callable[[int], Any]

    @classmethod
    def from_elements(cls, elements: Sequence[Any], shape: tuple[int, ...]) -> "_Vector":
        """Makes a vector of this shape from its elements, in row-major order."""
        ids = np.arange(len(elements)).reshape(shape)
        return cls(ids, list(elements).__getitem__)

    def elements(self) -> list[Any]:
        """Returns the elements, in row-major order."""
        return [self.element(int(element_id)) for element_id in np.ravel(self.ids)]

    def with_ids(self, ids: Any) -> "_Vector":
        """Returns the vector that holds the elements with these ids, in their shape."""
        return _Vector(ids, self.element)


class _Table(NamedTuple):
    """A term's table, which lies in memory, and so can be read at a traced index."""

    term: int
    shape: tuple[int, ...]


class ScalarRun:
    """One run of a pairwise function on scalars, which must be called under a trace.

    After the call, `lookups` lists what the function read, in order. `nudges[n]` is added to what
    lookup number n reads, so that JAX can differentiate by that.
    """

    def __init__(self, function: Pairwise, nudges: dict[int, Array]) -> None:
        self.lookups: list[Lookup] = []
        self._function = function
        self._nudges = nudges
        self._look_up_once = functools.cache(self._look_up)  # for fixed indices

    def __call__(self, score: Array) -> Array:
        jaxpr = self._function.jaxpr
        score_variable, *term_variables = jaxpr.invars
        values: dict[Any, _Vector | _Table] = {score_variable: _Vector.from_elements([score], ())}
        for number, variable in enumerate(term_variables):
            values[variable] = _Table(number, variable.aval.shape)

        def value_of(variable: Any) -> _Vector | _Table:
            if isinstance(variable, core.Literal):
                return _Vector.from_elements([retrace.literal_value(variable)], ())
            return values[variable]

        for equation in jaxpr.eqns:
            # A later error about one of the new equations then names the user's line too.
            with source_info_util.user_context(equation.source_info.traceback):
                inputs = [value_of(variable) for variable in equation.invars]
                results = self._apply(equation, inputs)
            values.update(zip(equation.outvars, results, strict=True))
            if len(self.lookups) > _MOST_LOOKUPS:
                detail = f" where it has read over {_MOST_LOOKUPS} numbers for each logit"
                raise UnsupportedError(equation, detail)

        result = self._as_vector(value_of(jaxpr.outvars[0]))
        return jnp.asarray(result.elements()[0])

    def _look_up(self, term: int, index: Any) -> Array:
        """Reads the entry at a flat index from a term's table, and records the lookup."""
        term_type = self._function.term_types[term]
        dtype = term_type.dtype
        is_fixed = isinstance(index, int)
        is_shared = set(self._function.term_axes[term]).isdisjoint("ts")  # by all queries and keys
        is_light = is_shared and not is_fixed and dtype.itemsize <= 4 and term_type.size < 2**31

        operand = np.int32(index) if is_fixed else index
        value: Array = LOOKUP.bind(operand, term=term, dtype=dtype, is_light=is_light)
        nudge = self._nudges.get(len(self.lookups))
        if nudge is not None:
            value += nudge.astype(dtype)
        self.lookups.append(Lookup(term, index, is_light))
        return value

    def _as_vector(self, value: _Vector | _Table) -> _Vector:
        """Turns a table into a vector whose elements are lookups at fixed indices."""
        if isinstance(value, _Vector):
            return value
        ids = np.arange(math.prod(value.shape)).reshape(value.shape)
        return _Vector(ids, functools.partial(self._look_up_once, value.term))

    def _apply(self, equation: Any, inputs: list[_Vector | _Table]) -> list[_Vector]:
        """Returns the results of one equation."""
        if equation.primitive.name in ("dynamic_slice", "gather") and isinstance(inputs[0], _Table):
            _check_sizes(equation, equation.invars[1:])  # the table itself may have any size
            indices = [self._as_vector(value) for value in inputs[1:]]
            if equation.primitive.name == "gather":
                return [self._gather(equation, inputs[0], indices[0])]
            return [self._slice_table(equation, inputs[0], indices)]

        _check_sizes(equation, equation.invars)
        return _apply_to_vectors(equation, [self._as_vector(value) for value in inputs])

    def _slice_table(self, equation: Any, table: _Table, starts: list[_Vector]) -> _Vector:
        """Returns the result of a `dynamic_slice` of a table."""
        shape = equation.outvars[0].aval.shape
        corner = [start.elements()[0] for start in starts]
        return _Vector.from_elements(self._read_window(table, corner, shape), shape)

    def _gather(self, equation: Any, table: _Table, indices: _Vector) -> _Vector:
        """Returns the result of a `gather` from a table."""
        axes = equation.params["dimension_numbers"]
        sizes = equation.params["slice_sizes"]
        if axes.operand_batching_dims:
            raise UnsupportedError(equation, " with batch axes")

        # The last axis of `indices` holds the starts of one window.
        elements = []
        for ids in indices.ids.reshape(-1, indices.ids.shape[-1]):
            starts = dict(zip(axes.start_index_map, map(indices.element, ids), strict=True))
            elements += self._gather_window(equation, table, starts)

        window_shape = [
            size for axis, size in enumerate(sizes) if axis not in axes.collapsed_slice_dims
        ]
        windows = _Vector.from_elements(elements, (*indices.ids.shape[:-1], *window_shape))
        window_axes = range(-len(window_shape), 0)
        return windows.with_ids(np.moveaxis(windows.ids, window_axes, axes.offset_dims))

    def _gather_window(self, equation: Any, table: _Table, starts: dict[int, Any]) -> list[Array]:
        """Reads one window of a `gather`, and treats one that is out of bounds as its mode says.

        `starts` is by the table's axis, and the window starts at 0 along any axis that it lacks.
        """
        sizes = equation.params["slice_sizes"]
        mode = equation.params["mode"]
        corner = [starts.get(axis, 0) for axis in range(len(sizes))]
        window = self._read_window(table, corner, sizes)
        if mode == lax.GatherScatterMode.CLIP:
            return window

        def out_of_bounds(entry: Array) -> Array:
            if mode == lax.GatherScatterMode.FILL_OR_DROP:
                return jnp.asarray(equation.params["fill_value"], entry.dtype)
            # Without a fill, JAX reads the nearest entry, and gives it no gradient.
            return lax.stop_gradient(entry)

        fits_each_axis = (
            _clip_index(start, table.shape[axis] - sizes[axis]) == start
            for axis, start in starts.items()
        )
        is_inside = functools.reduce(jnp.logical_and, fits_each_axis)
        return [jnp.where(is_inside, entry, out_of_bounds(entry)) for entry in window]

    def _read_window(
        self, table: _Table, starts: Sequence[Any], sizes: Sequence[int]
    ) -> list[Array]:
        """Looks up each entry of a window of a table, in row-major order.

        As in XLA, a window that would reach outside the table is moved inside.
        """
        corner = [
            _clip_index(start, length - size)
            for start, size, length in zip(starts, sizes, table.shape, strict=True)
        ]
        entries = []
        for position in np.ndindex(*sizes):
            offset = int(np.ravel_multi_index(position, table.shape))
            index = PLACE.bind(*corner, shape=table.shape, offset=offset)
            entries.append(self._look_up(table.term, index))
        return entries


def _check_sizes(equation: Any, inputs: Sequence[Any]) -> None:
    """Raises `UnsupportedError` if one of these inputs, or a result, has too many elements."""
    size = max(variable.aval.size for variable in (*inputs, *equation.outvars))
    if size > _LONGEST_VECTOR:
        raise UnsupportedError(equation, f" on {size:,} numbers for each logit")


def _clip_index(index: Any, highest: int) -> Array:
    """Clips an index of any integer dtype to between 0 and `highest`, and returns it as int32."""
    index = jnp.asarray(index)
    highest = min(highest, jnp.iinfo(index.dtype).max)
    return jnp.clip(index, 0, highest).astype(jnp.int32)


def _apply_to_vectors(equation: Any, vectors: list[_Vector]) -> list[_Vector]:
    """Returns the results of an equation that does not index a table."""
    name = equation.primitive.name
    if name == "unstack":
        parts = np.moveaxis(vectors[0].ids, equation.params["axis"], 0)
        return [vectors[0].with_ids(part) for part in parts]
    if name in _REARRANGEMENTS:
        return [_rearrange(equation, vectors)]
    if name in _REDUCTIONS:
        return [_reduce(equation, vectors[0])]
    if name == "dot_general":
        return [_dot_general(equation, *vectors)]
    if name == "dynamic_slice":
        return [_slice_vector(equation, *vectors)]

    # On scalars any operation passes, and `translate` decides whether the kernel has it.
    has_an_array = any(variable.aval.shape for variable in (*equation.invars, *equation.outvars))
    if has_an_array and name not in _ELEMENTWISE:
        raise UnsupportedError(equation)
    return _apply_elementwise(equation, vectors)


# The operations that may be applied to a vector one element at a time.
_ELEMENTWISE = frozenset(
    """abs add and ceil clamp convert_element_type cos cosh div eq erf erfc exp exp2 expm1 floor ge
    gt integer_pow is_finite le log log1p log2 logistic lt max min mul ne neg not or pow rem round
    rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt square
    stop_gradient sub tan tanh xor""".split()  # noqa: SIM905
)


def _apply_elementwise(equation: Any, vectors: list[_Vector]) -> list[_Vector]:
    """Broadcasts the inputs to the result's shape, and applies the equation to each element."""
    shape = equation.outvars[0].aval.shape
    by_input = [
        vector.with_ids(np.broadcast_to(vector.ids, shape)).elements() for vector in vectors
    ]
    by_element = [_apply_to_scalars(equation, *inputs) for inputs in zip(*by_input, strict=True)]
    return [_Vector.from_elements(elements, shape) for elements in zip(*by_element, strict=True)]


def _apply_to_scalars(equation: Any, *inputs: Any) -> list[Any]:
    """Applies an equation. One on constants is evaluated now, so the kernel need not have it."""
    if not inputs or any(_is_traced(value) for value in inputs):
        return retrace.repeat_operation(equation, *inputs)
    with jax.ensure_compile_time_eval():
        results = retrace.repeat_operation(equation, *inputs)
    return [result if _is_traced(result) else np.asarray(result) for result in results]


def _is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def _broadcast_ids(ids: Any, shape: Any, broadcast_dimensions: Any, **_: Any) -> Any:
    new_axes = tuple(axis for axis in range(len(shape)) if axis not in broadcast_dimensions)
    return np.broadcast_to(np.expand_dims(ids[0], new_axes), shape)


def _slice_ids(ids: Any, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> Any:
    steps = strides or [1] * len(start_indices)
    return ids[0][tuple(map(slice, start_indices, limit_indices, steps))]


def _reshape_ids(ids: Any, new_sizes: Any, dimensions: Any, **_: Any) -> Any:
    ordered = ids[0] if dimensions is None else np.transpose(ids[0], dimensions)
    return np.reshape(ordered, new_sizes)


# The operations that only move elements. Each function takes a list with the ids of each input, and
# the primitive's parameters, and returns the ids of the result.
_REARRANGEMENTS: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast_ids,
    "slice": _slice_ids,
    "reshape": _reshape_ids,
    "squeeze": lambda ids, dimensions, **_: np.squeeze(ids[0], dimensions),
    "concatenate": lambda ids, dimension, **_: np.concatenate(ids, dimension),
    "stack": lambda ids, axis, **_: np.stack(ids, axis),
    "transpose": lambda ids, permutation, **_: np.transpose(ids[0], permutation),
    "rev": lambda ids, dimensions, **_: np.flip(ids[0], dimensions),
}


def _rearrange(equation: Any, vectors: list[_Vector]) -> _Vector:
    """Returns the result of an operation that only moves elements.

    It reads none of them, so taking one entry of a term costs one lookup.
    """
    # The elements of all the inputs get new ids, which index `origins`.
    origins: list[tuple[_Vector, int]] = []
    new_ids = []
    for vector in vectors:
        counting = np.arange(np.size(vector.ids)).reshape(np.shape(vector.ids))
        new_ids.append(len(origins) + counting)
        origins += [(vector, int(old_id)) for old_id in np.ravel(vector.ids)]

    def element(new_id: int) -> Any:
        vector, old_id = origins[new_id]
        return vector.element(old_id)

    move = _REARRANGEMENTS[equation.primitive.name]
    return _Vector(np.asarray(move(new_ids, **equation.params)), element)


def _extreme(pick: Callable[[Array, Array], Array], elements: list[Array]) -> Array:
    """Returns the maximum or minimum. As in JAX, elements that tie share its gradient equally."""
    best = functools.reduce(pick, map(lax.stop_gradient, elements))
    if not jnp.issubdtype(best.dtype, jnp.floating):
        return best
    ties = [element == best for element in elements]
    tie_count = sum(is_tie.astype(best.dtype) for is_tie in ties)
    # These differences are all 0, and only carry the gradient.
    differences = sum(
        jnp.where(is_tie & jnp.isfinite(best), element - best, 0)
        for is_tie, element in zip(ties, elements, strict=True)
    )
    return best + differences / jnp.maximum(tie_count, 1)


def _index_of_extreme(pick: Callable[[Array, Array], Array], elements: list[Array]) -> Array:
    """Returns the index of the first element that is the maximum or minimum, or is NaN."""
    best = functools.reduce(pick, elements)
    first = jnp.int32(0)
    for index, element in reversed(list(enumerate(elements))):
        first = jnp.where((element == best) | (element != element), index, first)
    return first


# For each reduction, the function that reduces a list of scalars.
_REDUCTIONS: dict[str, Callable[[list[Array]], Array]] = {
    "reduce_sum": functools.partial(functools.reduce, lax.add),
    "reduce_prod": functools.partial(functools.reduce, lax.mul),
    "reduce_and": functools.partial(functools.reduce, lax.bitwise_and),
    "reduce_or": functools.partial(functools.reduce, lax.bitwise_or),
    "reduce_max": functools.partial(_extreme, lax.max),
    "reduce_min": functools.partial(_extreme, lax.min),
    "argmax": functools.partial(_index_of_extreme, lax.max),
    "argmin": functools.partial(_index_of_extreme, lax.min),
}


def _reduce(equation: Any, vector: _Vector) -> _Vector:
    """Returns the result of one of `_REDUCTIONS`."""
    reduction = _REDUCTIONS[equation.primitive.name]
    axes = equation.params["axes"]
    result_type = equation.outvars[0].aval
    reduced_axes_last = np.moveaxis(vector.ids, axes, range(-len(axes), 0))

    results = []
    for ids in reduced_axes_last.reshape(result_type.size, -1):
        group = [jnp.asarray(element) for element in vector.with_ids(ids).elements()]
        results.append(reduction(group).astype(result_type.dtype))
    return _Vector.from_elements(results, result_type.shape)


def _dot_general(equation: Any, left: _Vector, right: _Vector) -> _Vector:
    """Returns the result of a `dot_general`, as sums of products of scalars."""
    (left_summed, right_summed), (left_batch, right_batch) = equation.params["dimension_numbers"]
    result_type = equation.outvars[0].aval

    def dot(row: Any, column: Any) -> Array:
        pairs = zip(left.with_ids(row).elements(), right.with_ids(column).elements(), strict=True)
        dtype = result_type.dtype
        products = (jnp.astype(first, dtype) * jnp.astype(second, dtype) for first, second in pairs)
        return functools.reduce(jnp.add, products)

    left_matrices = _as_matrices(left.ids, left_batch, left_summed)
    right_matrices = _as_matrices(right.ids, right_batch, right_summed)
    elements = []
    for rows, columns in zip(left_matrices, right_matrices, strict=True):
        elements += [dot(row, column) for row, column in itertools.product(rows, columns)]
    return _Vector.from_elements(elements, result_type.shape)


def _as_matrices(ids: Any, batch_axes: Sequence[int], summed_axes: Sequence[int]) -> Any:
    """Reshapes the ids of one side of a `dot_general` to `[batch, free, summed]`."""
    free_axes = [axis for axis in range(ids.ndim) if axis not in (*batch_axes, *summed_axes)]
    groups = batch_axes, free_axes, summed_axes
    shape = [math.prod(ids.shape[axis] for axis in group) for group in groups]
    return ids.transpose([*batch_axes, *free_axes, *summed_axes]).reshape(shape)


def _slice_vector(equation: Any, vector: _Vector, *starts: _Vector) -> _Vector:
    """Returns the result of a `dynamic_slice` of a vector that the function has computed.

    Such a vector is not in memory, so each element is selected from all the possible windows.
    """
    sizes = equation.params["slice_sizes"]
    windows = np.lib.stride_tricks.sliding_window_view(vector.ids, sizes)

    # The first axes of `windows` run over the possible starts.
    window_number = jnp.int32(0)
    for start, count in zip(starts, windows.shape, strict=False):
        window_number = window_number * count + _clip_index(start.elements()[0], count - 1)

    candidates = windows.reshape(-1, math.prod(sizes)).T  # a row for each element of the result
    elements = [lax.select_n(window_number, *vector.with_ids(ids).elements()) for ids in candidates]
    return _Vector.from_elements(elements, sizes)
