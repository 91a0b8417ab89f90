"""Splits a score or mask function into what XLA can work out beforehand, and the pairwise rest.

Take `lambda score, b, h, q, kv: score + gate[b, h, q] - gate[b, h, kv]`. The two lookups each need
only a query or only a key, so they become *terms*: a `[B,N,T,1]` and a `[B,N,1,S]` array. A kernel
gets those, and the *pairwise* function `score + first - second`. Terms are sharded, padded and
cut as a bias is, and JAX carries their gradients on to `gate`.

A term may have more axes, as a table does that the pairwise function looks up by `q - kv`.
"""

import contextlib
import dataclasses
import functools
import hashlib
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jaxtyping import Array, Bool, Float, Int32, Shaped

from praxis_cudnn_attn.attention.functions import guard, retrace

# After B and N come T or 1, then S or 1, and then the axes of a table.
type Term = Shaped[Array, "#B #N _ _ ..."]
type Shape = tuple[int, int, int, int]  # B, N, T and S


class Indices(NamedTuple):
    """A function's arguments, for a whole call."""

    row: Int32[Array, "B 1 1 1"]
    head: Int32[Array, "1 N 1 1"]
    query: Int32[Array, "1 1 T 1"]
    key: Int32[Array, "1 1 1 S"]

    @classmethod
    def of(cls, shape: Shape) -> "Indices":
        row, head, query, key = (jnp.arange(size, dtype=jnp.int32) for size in shape)
        return cls(*jnp.ix_(row, head, query, key))


@dataclasses.dataclass(frozen=True)
class Whole:
    """A user's function, traced and not yet split. What it closes over has become arguments."""

    indices: Sequence[Any]  # the variables for the score, and then for each of `Indices`
    closed_over: Sequence[Any]
    equations: Sequence[Any]
    result: Any

    def __call__(self, score: Array, where: Sequence[Array], closed_over: Sequence[Array]) -> Array:
        variables, values = (*self.indices, *self.closed_over), (score, *where, *closed_over)
        given = dict(zip(variables, values, strict=True))
        return jnp.asarray(retrace.evaluated(self.equations, given, [self.result])[0])


class _Recipe(NamedTuple):
    """How XLA computes one term."""

    equations: Sequence[Any]
    result: Any
    reads: frozenset[str]  # the fields of `Indices`


@dataclasses.dataclass(frozen=True)
class Pairwise:
    """A function of one logit's score and terms. A mask function ignores the score.

    Two are equal if they, and their derivatives, do the same operations. So a compiled program
    serves any values of the terms, and never serves another function.
    """

    jaxpr: Any = dataclasses.field(compare=False, repr=False)  # it closes over nothing
    whole: Whole = dataclasses.field(compare=False, repr=False)
    recipes: Sequence[_Recipe] = dataclasses.field(compare=False, repr=False)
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

        def guarded(seen: Array, *values: Array) -> Array:
            given = dict(zip(self.jaxpr.invars, values, strict=True))
            return guard.evaluated(self.jaxpr.eqns, given, self.jaxpr.outvars[0], seen)

        return on_grid(guarded, seen, scores, *map(guard.widened, terms)).astype(scores.dtype)

    def terms(
        self,
        closed_over: Sequence[Array],
        shape: Shape,
        seen: Callable[[], Array] | None = None,
    ) -> tuple[Term, ...]:
        """An entry that no visible logit reads may be NaN, and that reaches no gradient.

        Without `seen`, which gives the mask, those are the entries whose gradient is 0. That needs
        no T×S array, but leaves the terms without a forward-mode derivative.
        """

        def term(recipe: _Recipe) -> Term:
            compute = functools.partial(_term, self.whole, recipe, shape)
            if not guard.is_needed(recipe.equations):
                return compute(closed_over, None)
            if seen is None:
                return guard.by_the_gradient(compute, tuple(closed_over))
            shared = [at for at, name in enumerate(Indices._fields) if name not in recipe.reads]
            return compute(closed_over, seen().any(axis=shared, keepdims=True))

        return tuple(map(term, self.recipes))


def _term(
    whole: Whole, recipe: _Recipe, shape: Shape, closed_over: Sequence[Array], seen: Array | None
) -> Term:
    used = {id(value) for one in recipe.equations for value in one.invars}
    arrays = {
        variable: guard.widened(array) if id(variable) in used else array
        for variable, array in zip(whole.closed_over, closed_over, strict=True)
        if id(variable) in used or variable is recipe.result
    }

    def at(is_seen: Array, *where: Array) -> Array:
        given = arrays | dict(zip(whole.indices[1:], where, strict=True))
        return guard.evaluated(
            recipe.equations, given, recipe.result, None if seen is None else is_seen
        )

    named = Indices.of(shape)._asdict().items()
    where = (one if name in recipe.reads else one[:1, :1, :1, :1] for name, one in named)
    found: Term = on_grid(at, jnp.ones((1, 1, 1, 1), bool) if seen is None else seen, *where)
    return found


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
    function: Callable[..., Array], shape: Shape, score_dtype: Any = jnp.float32
) -> tuple[Pairwise, tuple[Array, ...]]:
    """`function` takes a score and an index into each axis of `shape`. It is called once.

    The arrays are what it closes over, for `Pairwise.terms`.
    """
    whole, closed_over = _traced(function, score_dtype)
    sizes = dict(zip(Indices._fields, shape, strict=True))
    reads = _arguments_read(whole.equations, whole.indices, whole.closed_over)
    equations = retrace.looked_up_at_once(
        whole.equations, lambda value: math.prod(sizes.get(name, 1) for name in reads(value))
    )
    reads = _arguments_read(equations, whole.indices, whole.closed_over)

    def is_pairwise(value: Any) -> bool:
        if not reads(value):  # a number stays in the function, where the compiler can fold it
            return value.aval.shape == ()
        return "score" in reads(value) or {"query", "key"} <= reads(value)

    result, score = whole.result, whole.indices[0]
    inner = _needed_for([result], [one for one in equations if is_pairwise(one.outvars[0])])
    sources = [value for value in _inputs(inner, result) if not is_pairwise(value)]
    recipes = [_Recipe(_needed_for([one], equations), one, reads(one)) for one in sources]
    letters = dict(zip(Indices._fields, "bnts", strict=True))
    axes = tuple("".join(letters[one] for one in letters if one in way.reads) for way in recipes)

    def rest(*values: Array) -> Array:
        given = dict(zip((score, *sources), values, strict=True))
        return retrace.evaluated(inner, given, [result])[0]

    types = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in (score, *sources)]
    with retrace.on_no_mesh():
        unnamed = Pairwise(jax.make_jaxpr(rest)(*types).jaxpr, whole, recipes, "", axes)
        # Hashing `unnamed`, and not `rest`, traces its custom derivatives in the user's shard_map.
        return dataclasses.replace(unnamed, fingerprint=_fingerprint(unnamed, types)), closed_over


def _traced(function: Callable[..., Array], score_dtype: Any) -> tuple[Whole, tuple[Array, ...]]:
    """Whatever depends on no argument is computed here, and counts as closed over."""
    scalars = (jax.ShapeDtypeStruct((), kind) for kind in (score_dtype, *[jnp.int32] * 4))
    # Without jit, `jax.numpy` leaves plain operations. A new lambda is in no cache of traces.
    with jax.disable_jit():
        traced = jax.make_jaxpr(lambda *arguments: function(*arguments))(*scalars)
    jaxpr: Any = traced.jaxpr
    reads = _arguments_read(jaxpr.eqns, jaxpr.invars, jaxpr.constvars)
    varying = [one for one in jaxpr.eqns if not one.outvars or reads(one.outvars[0]) != {"array"}]
    # Naming a `shard_map`'s axis, as `axis_index` does, is an effect to JAX, and harmless up here.
    effects = {one for one in jaxpr.effects if type(one).__name__ != "NamedAxisEffect"}
    if effects := effects.union(*(one.effects for one in varying)):
        raise TypeError(
            "Expected a mask or score function with no side effects, since it runs inside a "
            f"kernel, got one with {', '.join(map(str, effects))}. Make that call outside it."
        )
    (result,) = jaxpr.outvars
    varying = _needed_for([result], varying)
    fixed = [value for value in _inputs(varying, result) if reads(value) == {"array"}]
    constants = dict(zip(jaxpr.constvars, map(on_every_device, traced.consts), strict=True))
    values = retrace.evaluated(_needed_for(fixed, jaxpr.eqns), constants, fixed)
    return Whole(jaxpr.invars, fixed, varying, result), tuple(map(jnp.asarray, values))


def _inputs(equations: Sequence[Any], result: Any) -> list[Any]:
    """Each variable that they read, once."""
    used = (*(value for one in equations for value in one.invars), result)
    return list(dict.fromkeys(value for value in used if not isinstance(value, core.Literal)))


def call(name: str, function: Callable[..., Any], kind: Any, *arguments: Array) -> Array:
    """Calls a user's function, which must give one number of this kind."""
    try:
        with jax.numpy_dtype_promotion("standard"), _refusing_new_variables(name):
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
    if not (any(sharding.spec.partitions) or sharding.spec.reduced):
        return array
    return jax.sharding.reshard(array, sharding.update(spec=jax.sharding.PartitionSpec()))


def _arguments_read(
    equations: Sequence[Any], indices: Sequence[Any], arrays: Sequence[Any]
) -> Callable[[Any], frozenset[str]]:
    """For each value, the names of the arguments that it depends on, and "array" if on any."""
    names = "score", *Indices._fields
    found = {value: frozenset({name}) for value, name in zip(indices, names, strict=True)}
    found |= dict.fromkeys(arrays, frozenset({"array"}))

    def reads(value: Any) -> frozenset[str]:
        return frozenset() if isinstance(value, core.Literal) else found[value]

    for equation in equations:
        makes_array = bool(equation.effects) or any(value.aval.shape for value in equation.outvars)
        inputs = frozenset(["array"] * makes_array).union(*map(reads, equation.invars))
        found |= dict.fromkeys(equation.outvars, inputs)
    return reads


def _needed_for(results: Sequence[Any], equations: Sequence[Any]) -> list[Any]:
    wanted, kept = set(map(id, results)), []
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
        if isinstance(constant, jax.core.Tracer):
            raise TypeError(
                "Expected a score function whose custom derivatives close over no traced array, "
                f"got one that closes over {jax.typeof(constant)}. Pass it as an argument."
            )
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


def _refusing_new_variables(name: str) -> contextlib.AbstractContextManager[None]:
    """Raises if a Linen module makes parameters inside a user's function, and so keeps tracers.

    If Flax is not loaded, there can be no module.
    """

    def count(module: Any) -> int:
        return len(jax.tree.leaves(module.variables.get("params"))) if module.scope else 0

    def intercept(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        before, result = count(context.module), method(*args, **kwargs)
        if count(context.module) > before:
            raise TypeError(
                f"Expected {name} to use only parameters that exist, got a "
                f"{type(context.module).__name__} that makes its own inside it. Make the module "
                f"outside {name}, and call it once there, as on `jnp.zeros(…)`."
            )
        return result

    linen = sys.modules.get("flax.linen")
    return linen.intercept_methods(intercept) if linen else contextlib.nullcontext()
