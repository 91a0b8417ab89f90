"""Splits a score or mask function into what XLA can work out beforehand, and the pairwise rest.

Take `lambda score, b, h, q, kv: score + gate[b, h, q] - gate[b, h, kv]`. The two lookups each need
only a query or only a key, so they become *terms*: a `[B,N,T,1]` and a `[B,N,1,S]` array. A kernel
gets those, and the *pairwise* function `score + first - second`. Terms are sharded, padded and
cut as a bias is, and JAX carries their gradients on to `gate`.

A term may have more axes, as a table does that the pairwise function looks up by `q - kv`.
"""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jaxtyping import Array, Bool, Float, Int32, Shaped

from praxis_cudnn_attn.attention import retrace

# After B and N come T or 1, then S or 1, and then the axes of a table.
type Term = Shaped[Array, "#B #N _ _ ..."]


class Indices(NamedTuple):
    """A function's arguments, for a whole call."""

    row: Int32[Array, "B 1 1 1"]
    head: Int32[Array, "1 N 1 1"]
    query: Int32[Array, "1 1 T 1"]
    key: Int32[Array, "1 1 1 S"]

    @classmethod
    def of(cls, shape: tuple[int, int, int, int]) -> "Indices":
        row, head, query, key = (jnp.arange(size, dtype=jnp.int32) for size in shape)
        return cls(*jnp.ix_(row, head, query, key))


@dataclasses.dataclass(frozen=True)
class Pairwise:
    """A function of one logit's score and terms. A mask function ignores the score.

    Two are equal if they, and their derivatives, do the same operations. So a compiled program
    serves any values of the terms, and never serves another function.
    """

    jaxpr: Any = dataclasses.field(compare=False, repr=False)  # it closes over nothing
    fingerprint: str
    term_axes: tuple[str, ...]  # for each term, those of "bnts" along which it differs

    @property
    def term_types(self) -> list[Any]:
        """The dtype of each term, and the shape of its table."""
        return [variable.aval for variable in self.jaxpr.invars[1:]]

    def __call__(self, score: Any, *terms: Array) -> Array:
        given = dict(zip(self.jaxpr.invars, (score, *terms), strict=True))
        return retrace.evaluated(self.jaxpr.eqns, given, self.jaxpr.outvars)[0]

    def allowed(self, terms: Sequence[Term]) -> Bool[Array, "#B #N #T #S"]:
        return on_grid(self, jnp.zeros((1, 1, 1, 1), jnp.float32), *terms)

    def scores(
        self, scores: Float[Array, "B N T S"], terms: Sequence[Term], seen: Array
    ) -> Float[Array, "B N T S"]:
        """Where a logit is not `seen` the function may be NaN, and that reaches no gradient."""

        def guarded(score: Array, seen: Array, *terms: Array) -> Array:
            def guard(value: Array) -> Array:
                return jnp.where(seen, value, jax.lax.stop_gradient(value))

            # A table is guarded where it is read, since guarding all of it would copy it.
            values = (one if one.ndim else guard(one) for one in (score, *terms))
            given = dict(zip(self.jaxpr.invars, values, strict=True))
            return retrace.evaluated(self.jaxpr.eqns, given, self.jaxpr.outvars, guard)[0]

        given = scores.astype(self.jaxpr.invars[0].aval.dtype)
        return on_grid(guarded, given, seen, *terms).astype(scores.dtype)


def on_grid(function: Callable[..., Any], *arrays: Array) -> Any:
    """Maps a function of single entries over the first four axes, which broadcast."""

    def along(axes_left: int, *arrays: Array) -> Any:
        if axes_left == 0:
            return function(*arrays)
        size = next((array.shape[0] for array in arrays if array.shape[0] != 1), 1)
        axes = [None if array.shape[0] == 1 else 0 for array in arrays]
        given = [array[0] if array.shape[0] == 1 else array for array in arrays]
        return jax.vmap(functools.partial(along, axes_left - 1), axes, axis_size=size)(*given)

    return along(4, *arrays)


def split(
    function: Callable[..., Array], shape: tuple[int, int, int, int], score_dtype: Any = jnp.float32
) -> tuple[Pairwise, tuple[Term, ...]]:
    """`function` takes a score and an index into each axis of `shape`. It is called once."""
    indices = Indices.of(shape)
    scalars = (jax.ShapeDtypeStruct((), kind) for kind in (score_dtype, *[jnp.int32] * 4))
    # Without jit, `jax.numpy` leaves plain operations. A new lambda is in no cache of traces.
    with jax.disable_jit():
        traced = jax.make_jaxpr(lambda *arguments: function(*arguments))(*scalars)
    jaxpr: Any = traced.jaxpr
    (result,) = jaxpr.outvars
    if jaxpr.effects:
        raise TypeError(
            "Expected a mask or score function with no side effects, since it runs inside a "
            f"kernel, got one with {', '.join(map(str, jaxpr.effects))}. Remove the call."
        )
    closed_over = dict(zip(jaxpr.constvars, map(on_every_device, traced.consts), strict=True))
    reads = _arguments_read(jaxpr)

    def is_pairwise(value: Any) -> bool:
        if not reads(value):  # a number stays in the function, where the compiler can fold it
            return value.aval.shape == ()
        return "score" in reads(value) or {"query", "key"} <= reads(value)

    inner = _needed_for(result, [one for one in jaxpr.eqns if is_pairwise(one.outvars[0])])
    used = (value for one in inner for value in one.invars)
    sources = [value for value in (*used, result) if not isinstance(value, core.Literal)]
    sources = list(dict.fromkeys(value for value in sources if not is_pairwise(value)))

    def term(source: Any) -> Term:
        def at(*where: Array) -> Array:
            given = closed_over | dict(zip(jaxpr.invars[1:], where, strict=True))
            (value,) = retrace.evaluated(_needed_for(source, jaxpr.eqns), given, [source])
            return jnp.asarray(value)

        named = indices._asdict().items()
        found: Term = on_grid(
            at, *(one if name in reads(source) else one[:1, :1, :1, :1] for name, one in named)
        )
        return found

    def rest(*values: Array) -> Array:
        given = dict(zip((jaxpr.invars[0], *sources), values, strict=True))
        return retrace.evaluated(inner, given, [result])[0]

    types = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in (jaxpr.invars[0], *sources)]
    terms = tuple(map(term, sources))
    axes = ("".join(itertools.compress("bnts", [n != 1 for n in one.shape[:4]])) for one in terms)
    with retrace.on_no_mesh():
        unnamed = Pairwise(jax.make_jaxpr(rest)(*types).jaxpr, "", tuple(axes))
        # Hashing `unnamed`, and not `rest`, traces its custom derivatives in the user's shard_map.
        return dataclasses.replace(unnamed, fingerprint=_fingerprint(unnamed, types)), terms


def call(name: str, function: Callable[..., Any], kind: Any, *arguments: Array) -> Array:
    """Calls a user's function, which must give one number of this kind."""
    try:
        with jax.numpy_dtype_promotion("standard"):
            result = function(*arguments)
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
        error.add_note(
            f"{name} is traced by JAX. Use &, |, ~ and jnp.where in the place of and, or, not and "
            "if, and make a NumPy array a JAX array before you index it."
        )
        raise
    found = jnp.asarray(result) if isinstance(result, (Array, np.generic, int, float)) else None
    if found is None or found.shape or not jnp.issubdtype(found.dtype, kind):
        wanted = "boolean" if kind is jnp.bool else "number"
        got = repr(result) if found is None else f"{found.dtype} {found.shape}"
        raise TypeError(
            f"Expected {name} to return one {wanted}, got {got}. Write it for a single logit."
        )
    return found


def on_every_device(array: Any) -> Any:
    """On a mesh with explicit axes, JAX will index only such an array without being told how."""
    sharding = jax.typeof(array).sharding
    if not any(sharding.spec):
        return array
    return jax.sharding.reshard(array, sharding.update(spec=jax.sharding.PartitionSpec()))


def _arguments_read(jaxpr: Any) -> Callable[[Any], frozenset[str]]:
    """For each value, the names of the arguments that it depends on, and "array" if on any."""
    names = "score", *Indices._fields
    found = {value: frozenset({name}) for value, name in zip(jaxpr.invars, names, strict=True)}
    found |= dict.fromkeys(jaxpr.constvars, frozenset({"array"}))

    def reads(value: Any) -> frozenset[str]:
        return frozenset() if isinstance(value, core.Literal) else found[value]

    for equation in jaxpr.eqns:
        makes_array = any(value.aval.shape for value in equation.outvars)
        inputs = frozenset(["array"] * makes_array).union(*map(reads, equation.invars))
        found |= dict.fromkeys(equation.outvars, inputs)
    return reads


def _needed_for(result: Any, equations: Sequence[Any]) -> list[Any]:
    wanted, kept = {id(result)}, []
    for equation in reversed(equations):
        if any(id(value) in wanted for value in equation.outvars):
            wanted.update(map(id, equation.invars))
            kept.append(equation)
    return kept[::-1]


def _fingerprint(function: Callable[..., Array], types: list[jax.ShapeDtypeStruct]) -> str:
    def with_derivative(*values: Array) -> Any:
        result, pull_back = jax.vjp(function, *values)
        return pull_back(result), result

    traced = jax.make_jaxpr(function)(*types)
    # A custom derivative is not in a function's text, and nor are the values of inner constants.
    is_custom = any(name in str(traced) for name in ("custom_jvp", "custom_vjp"))
    if is_custom and jnp.issubdtype(traced.out_avals[0].dtype, jnp.floating):
        traced = jax.make_jaxpr(with_derivative)(*types)
    digest = hashlib.sha256(str(traced).encode())
    for constant in _constants(traced):
        digest.update(np.asarray(constant).tobytes())
    return digest.hexdigest()


def _constants(jaxpr: Any) -> Iterator[Any]:
    yield from getattr(jaxpr, "consts", ())
    for equation in jaxpr.eqns:
        yield from (one.val for one in equation.invars if isinstance(one, core.Literal))
        for inner in jax.tree.leaves(equation.params):
            if hasattr(inner, "eqns"):
                yield from _constants(inner)


def entry(array: Array, *indices: Array) -> Array:
    """`array[indices]`, where an axis of size 1 is shared, so that no term gets that axis."""
    return array[
        tuple(0 if size == 1 else at for size, at in zip(array.shape, indices, strict=False))
    ]
