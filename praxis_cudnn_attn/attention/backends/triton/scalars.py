"""Rewrites a pairwise function so that every value in it is one number.

A Triton program then runs it on a whole tile at once. Tables are read by *lookups* at a flat index,
and a short vector, such as a pair of coordinates, becomes its elements.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core, source_info_util

from praxis_cudnn_attn.attention import pairwise
from praxis_cudnn_attn.attention.pairwise import Pairwise

_LONGEST_VECTOR = 64

# Reads the entry at a flat index from the table of the term that has this number.
LOOKUP = core.Primitive("lookup")
LOOKUP.def_abstract_eval(lambda index, *, term, dtype: jax.core.ShapedArray((), dtype))


class UnsupportedError(Exception):
    """The function has an operation that the kernel cannot take."""

    def __init__(self, equation: Any, how: str = "") -> None:
        line = source_info_util.summarize(equation.source_info)
        super().__init__(f"`{equation.primitive.name}`{how}, at {line}")


class Lookup(NamedTuple):
    term: int
    index: Any  # a Python integer, if it is the same for every logit


@dataclasses.dataclass
class _Vector:
    """An array of any shape, a scalar too. `places` has the number of each element."""

    places: Any
    element: Callable[[int], Any]

    @classmethod
    def of(cls, elements: Sequence[Any], shape: tuple[int, ...]) -> "_Vector":
        return cls(np.arange(len(elements)).reshape(shape), list(elements).__getitem__)

    def elements(self) -> list[Any]:
        return [self.element(int(place)) for place in np.ravel(self.places)]


class _Table(NamedTuple):
    term: int
    shape: tuple[int, ...]


class Scalars:
    """One run of the function, under a trace. `lookups` then lists what it read, in order.

    `nudges[n]` is added to what lookup number n reads, so that JAX can differentiate by that.
    """

    def __init__(self, function: Pairwise, nudges: dict[int, Array]) -> None:
        self.lookups: list[Lookup] = []
        self._function, self._nudges = function, nudges
        self._at_fixed_index = functools.cache(self._read)

    def __call__(self, score: Array) -> Array:
        jaxpr = self._function.jaxpr
        values: dict[Any, _Vector | _Table] = {jaxpr.invars[0]: _Vector.of([score], ())}
        for number, term in enumerate(jaxpr.invars[1:]):
            values[term] = _Table(number, term.aval.shape)

        def read(value: Any) -> _Vector | _Table:
            return (
                _Vector.of([pairwise.number(value)], ())
                if isinstance(value, core.Literal)
                else values[value]
            )

        for equation in jaxpr.eqns:
            if len(equation.outvars) != 1:
                raise UnsupportedError(equation)
            with source_info_util.user_context(equation.source_info.traceback):
                values[equation.outvars[0]] = self._apply(
                    equation, list(map(read, equation.invars))
                )
        return jnp.asarray(self._vector(read(jaxpr.outvars[0])).elements()[0])

    def _read(self, term: int, index: Any) -> Array:
        dtype = self._function.term_types[term].dtype
        value: Array = LOOKUP.bind(jnp.int32(index), term=term, dtype=dtype)
        if (nudge := self._nudges.get(len(self.lookups))) is not None:
            value += nudge.astype(dtype)
        self.lookups.append(Lookup(term, index))
        return value

    def _vector(self, value: _Vector | _Table) -> _Vector:
        if isinstance(value, _Vector):
            return value
        places = np.arange(math.prod(value.shape)).reshape(value.shape)
        return _Vector(places, functools.partial(self._at_fixed_index, value.term))

    def _apply(self, equation: Any, inputs: list[_Vector | _Table]) -> _Vector:
        name, shape = equation.primitive.name, equation.outvars[0].aval.shape
        reads_table = name in ("dynamic_slice", "gather") and isinstance(inputs[0], _Table)
        arrays = [*equation.invars[reads_table:], *equation.outvars]
        if (size := max(value.aval.size for value in arrays)) > _LONGEST_VECTOR:
            raise UnsupportedError(equation, f" on {size:,} numbers for each logit")
        vectors = [self._vector(value) for value in inputs[reads_table:]]
        if reads_table and isinstance(table := inputs[0], _Table):
            if name == "gather":
                return self._gather(equation, table, vectors[0])
            starts = [start.elements()[0] for start in vectors]
            return _Vector.of(self._window(table, starts, shape), shape)
        if name in _REARRANGEMENTS:
            return _rearranged(equation, vectors)
        if name in _REDUCTIONS:
            return _reduced(equation, vectors[0])
        if any(value.aval.shape not in ((), shape) for value in equation.invars) or (
            shape and name not in ELEMENTWISE
        ):
            raise UnsupportedError(equation)
        spread = (_Vector(np.broadcast_to(one.places, shape), one.element) for one in vectors)
        rows = zip(*(one.elements() for one in spread), strict=True)
        return _Vector.of([pairwise.apply(equation, *row)[0] for row in rows], shape)

    def _window(self, table: _Table, starts: Sequence[Any], sizes: Sequence[int]) -> list[Array]:
        """As in XLA, a window that would reach outside the table is moved inside."""
        corner = jnp.int32(0)
        for start, size, length in zip(starts, sizes, table.shape, strict=True):
            corner = corner * length + jnp.clip(start, 0, length - size).astype(jnp.int32)
        offsets = (int(np.ravel_multi_index(at, table.shape)) for at in np.ndindex(*sizes))
        return [self._read(table.term, corner + offset) for offset in offsets]

    def _gather(self, equation: Any, table: _Table, indices: _Vector) -> _Vector:
        axes, sizes = equation.params["dimension_numbers"], equation.params["slice_sizes"]
        if axes.operand_batching_dims:
            raise UnsupportedError(equation, " with batch axes")
        elements = []
        for places in indices.places.reshape(-1, indices.places.shape[-1]):
            given = dict(zip(axes.start_index_map, map(indices.element, places), strict=True))
            window = self._window(table, [given.get(axis, 0) for axis in range(len(sizes))], sizes)
            if equation.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
                fits = [(at >= 0) & (at <= table.shape[a] - sizes[a]) for a, at in given.items()]
                inside, fill = (
                    functools.reduce(jnp.logical_and, fits),
                    equation.params["fill_value"],
                )
                window = [jnp.where(inside, one, jnp.asarray(fill, one.dtype)) for one in window]
            elements += window
        kept = [size for axis, size in enumerate(sizes) if axis not in axes.collapsed_slice_dims]
        found = _Vector.of(elements, (*indices.places.shape[:-1], *kept))
        places = np.moveaxis(found.places, range(-len(kept), 0), axes.offset_dims)
        return _Vector(places, found.element)


def _broadcast(places: Any, shape: Any, broadcast_dimensions: Any, **_: Any) -> Any:
    added = tuple(axis for axis in range(len(shape)) if axis not in broadcast_dimensions)
    return np.broadcast_to(np.expand_dims(places[0], added), shape)


def _slice(places: Any, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> Any:
    steps = strides or [1] * len(start_indices)
    return places[0][tuple(map(slice, start_indices, limit_indices, steps))]


# What each operation that only moves elements does to their numbers.
_REARRANGEMENTS: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "squeeze": lambda places, dimensions, **_: np.squeeze(places[0], dimensions),
    "reshape": lambda places, new_sizes, dimensions, **_: np.reshape(
        places[0] if dimensions is None else np.transpose(places[0], dimensions), new_sizes
    ),
    "concatenate": lambda places, dimension, **_: np.concatenate(places, dimension),
    "stack": lambda places, axis, **_: np.stack(places, axis),
}
_REDUCTIONS = {
    "reduce_sum": lax.add, "reduce_prod": lax.mul, "reduce_max": lax.max, "reduce_min": lax.min,
    "reduce_and": lax.bitwise_and, "reduce_or": lax.bitwise_or,
}  # fmt: skip
# The operations that may be applied to a vector one element at a time.
ELEMENTWISE = frozenset(
    """abs add and ceil clamp convert_element_type cos div eq erf exp exp2 expm1 floor ge gt
    integer_pow is_finite le log log1p logistic lt max min mul ne neg not or pow rem round rsqrt
    select_n shift_left shift_right_arithmetic sign sin sqrt square stop_gradient sub tanh
    xor""".split()  # noqa: SIM905
)


def _rearranged(equation: Any, vectors: list[_Vector]) -> _Vector:
    """Reads an element only if it is used, so that one entry of a term is one lookup."""
    owners = [(one, int(place)) for one in vectors for place in np.ravel(one.places)]
    firsts = np.cumsum([0, *(np.size(one.places) for one in vectors)])
    numbered = [
        first + np.arange(np.size(one.places)).reshape(np.shape(one.places))
        for first, one in zip(firsts, vectors, strict=False)
    ]
    places = np.asarray(_REARRANGEMENTS[equation.primitive.name](numbered, **equation.params))
    return _Vector(places, lambda number: owners[number][0].element(owners[number][1]))


def _reduced(equation: Any, vector: _Vector) -> _Vector:
    axes, result = equation.params["axes"], equation.outvars[0].aval
    groups = np.moveaxis(vector.places, axes, range(-len(axes), 0)).reshape(result.size, -1)
    fold = functools.partial(functools.reduce, _REDUCTIONS[equation.primitive.name])
    return _Vector.of(
        [fold(_Vector(one, vector.element).elements()) for one in groups], result.shape
    )
