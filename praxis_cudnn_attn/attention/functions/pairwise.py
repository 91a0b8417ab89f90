"""Splits a score or mask function into what XLA can work out beforehand, and the pairwise rest.

Take `lambda score, b, h, q, kv: score + gate[b, h, q] - gate[b, h, kv]`. The two lookups each need
only a query or only a key, so they become *terms*: a `[B,N,T,1]` and a `[B,N,1,S]` array. A kernel
gets those, and the *pairwise* function `score + first - second`. Terms are sharded, padded and
cut as a bias is, and JAX carries their gradients on to `gate`.

A term may have more axes after those four. It is then a *table*, which the pairwise function looks
up, for example by `q - kv`.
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
# Returns what a variable of a traced function depends on. See `_find_dependencies`.
type _Dependencies = Callable[[Any], frozenset[str]]


def is_table(term: Term) -> bool:
    """Returns whether a term has axes in which the pairwise function looks it up."""
    return term.ndim > 4


class Indices(NamedTuple):
    """The index arguments of a mask or score function, for all the logits of a call."""

    row: Int32[Array, "B 1 1 1"]
    head: Int32[Array, "1 N 1 1"]
    query: Int32[Array, "1 1 T 1"]
    key: Int32[Array, "1 1 1 S"]

    @classmethod
    def from_shape(cls, shape: Shape) -> "Indices":
        """Returns the indices of logits that have this shape."""
        row, head, query, key = (jnp.arange(size, dtype=jnp.int32) for size in shape)
        return cls(*jnp.ix_(row, head, query, key))


@dataclasses.dataclass(frozen=True)
class WholeFunction:
    """A user's function, traced and not yet split. What it closes over has become arguments.

    Attributes:
      arguments: The jaxpr's variables for the score, and then for each field of `Indices`.
      closed_over: Its variables for the arrays that depend on no argument.
      equations: Its equations.
      result: The variable, or literal, that it returns.
    """

    arguments: Sequence[Any]
    closed_over: Sequence[Any]
    equations: Sequence[Any]
    result: Any

    def __call__(
        self, score: Array, indices: Sequence[Array], closed_over: Sequence[Array]
    ) -> Array:
        """Evaluates the function for one logit."""
        variables = *self.arguments, *self.closed_over
        values = dict(zip(variables, (score, *indices, *closed_over), strict=True))
        return jnp.asarray(retrace.evaluate(self.equations, values, [self.result])[0])


class _Recipe(NamedTuple):
    """The part of a `WholeFunction` with which XLA computes one term."""

    equations: Sequence[Any]
    result: Any
    depends_on: frozenset[str]  # it includes the fields of `Indices` along which the term differs


@dataclasses.dataclass(frozen=True)
class Pairwise:
    """A function of one logit's score and terms. A mask function ignores the score.

    Two are equal if they, and their derivatives, do the same operations. So a compiled program
    serves any values of the terms, and never serves another function.

    Attributes:
      jaxpr: The function. It takes the score and one entry of each term, and closes over nothing.
      whole: The function from which it was split.
      recipes: How each term is computed.
      fingerprint: A hash of the operations of the function, and of any custom derivatives.
      term_axes: For each term, the letters of "bnts" along which it differs.
    """

    jaxpr: Any = dataclasses.field(compare=False, repr=False)
    whole: WholeFunction = dataclasses.field(compare=False, repr=False)
    recipes: Sequence[_Recipe] = dataclasses.field(compare=False, repr=False)
    fingerprint: str
    term_axes: tuple[str, ...]

    @property
    def term_types(self) -> list[Any]:
        """The type of one entry of each term. It has a shape only if the term is a table."""
        return [variable.aval for variable in self.jaxpr.invars[1:]]

    def __call__(self, score: Any, *terms: Array) -> Array:
        """Evaluates the function for one logit, given that logit's entry of each term."""
        values = dict(zip(self.jaxpr.invars, (score, *terms), strict=True))
        return retrace.evaluate(self.jaxpr.eqns, values, self.jaxpr.outvars)[0]

    def allowed(self, terms: Sequence[Term]) -> Bool[Array, "#B #N #T #S"]:
        """Evaluates a mask function for every logit."""
        unused_score = jnp.zeros((1, 1, 1, 1), jnp.float32)
        return on_grid(self, unused_score, *terms)

    def scores(
        self, scores: Float[Array, "B N T S"], terms: Sequence[Term], seen: Array
    ) -> Float[Array, "B N T S"]:
        """Evaluates a score function for every logit.

        Where a logit is not `seen` the function may be NaN, and that reaches no gradient.
        """

        def score_one_logit(is_seen: Array, *arguments: Array) -> Array:
            values = dict(zip(self.jaxpr.invars, arguments, strict=True))
            return guard.evaluate(self.jaxpr.eqns, values, self.jaxpr.outvars[0], is_seen)

        wide_terms = map(guard.widen, terms)
        return on_grid(score_one_logit, seen, scores, *wide_terms).astype(scores.dtype)

    def terms(
        self,
        closed_over: Sequence[Array],
        shape: Shape,
        seen: Callable[[], Array] | None = None,
    ) -> tuple[Term, ...]:
        """Computes the terms for a call.

        An entry that no visible logit reads may be NaN, and that reaches no gradient.

        Args:
          closed_over: The arrays that `trace_and_split` returned with this function.
          shape: B, N, T and S.
          seen: Returns the dense mask, which shows the entries that visible logits read. Without
            it, those are taken to be the entries whose gradient is not 0. That needs no T×S array,
            but leaves a guarded term without a forward-mode derivative.
        """

        def term(recipe: _Recipe) -> Term:
            compute = functools.partial(_compute_term, self.whole, recipe, shape)
            if not guard.is_needed(recipe.equations):
                return compute(closed_over, None)
            if seen is None:
                return guard.compute_without_mask(compute, tuple(closed_over))
            shared_axes = [
                axis for axis, name in enumerate(Indices._fields) if name not in recipe.depends_on
            ]
            return compute(closed_over, seen().any(axis=shared_axes, keepdims=True))

        return tuple(map(term, self.recipes))


def _compute_term(
    whole: WholeFunction,
    recipe: _Recipe,
    shape: Shape,
    closed_over: Sequence[Array],
    seen: Array | None,
) -> Term:
    """Evaluates a recipe for every entry of its term. `seen` is True for those that are read."""
    used_ids = {id(variable) for equation in recipe.equations for variable in equation.invars}
    arrays = {}
    for variable, array in zip(whole.closed_over, closed_over, strict=True):
        if id(variable) in used_ids:
            arrays[variable] = guard.widen(array)
        elif variable is recipe.result:  # the term is this array itself
            arrays[variable] = array

    def compute_entry(is_seen: Array, *indices: Array) -> Array:
        values = arrays | dict(zip(whole.arguments[1:], indices, strict=True))
        return guard.evaluate(
            recipe.equations, values, recipe.result, None if seen is None else is_seen
        )

    all_indices = Indices.from_shape(shape)
    seen_grid = jnp.ones((1, 1, 1, 1), bool) if seen is None else seen
    # An index on which the term does not depend is cut to one entry, so its axis has size 1.
    term_indices = [
        index if name in recipe.depends_on else index[:1, :1, :1, :1]
        for name, index in all_indices._asdict().items()
    ]
    term: Term = on_grid(compute_entry, seen_grid, *term_indices)
    return term


def on_grid(function: Callable[..., Any], *arrays: Array) -> Any:
    """Maps a function of single entries over the arrays' first four axes, which broadcast."""

    def map_axes(axes_left: int, *arrays: Array) -> Any:
        if axes_left == 0:
            return function(*arrays)
        size = next((array.shape[0] for array in arrays if array.shape[0] != 1), 1)
        # An array that has size 1 here is not mapped, and loses the axis.
        in_axes = [None if array.shape[0] == 1 else 0 for array in arrays]
        arguments = [array[0] if array.shape[0] == 1 else array for array in arrays]
        map_inner_axes = functools.partial(map_axes, axes_left - 1)
        return jax.vmap(map_inner_axes, in_axes, axis_size=size)(*arguments)

    return map_axes(4, *arrays)


def trace_and_split(
    function: Callable[..., Array], shape: Shape, score_dtype: Any = jnp.float32
) -> tuple[Pairwise, tuple[Array, ...]]:
    """Traces a function of one logit, and splits it into terms and a pairwise function.

    Args:
      function: Takes a score, and an index into each axis of `shape`. It is called once.
      shape: B, N, T and S.
      score_dtype: The dtype of the score that it takes.

    Returns:
      The pairwise function, and the arrays that `function` closes over, for `Pairwise.terms`.
    """
    whole, closed_over = _trace(function, score_dtype)
    equations = _without_chained_lookups(whole, shape)
    depends_on = _find_dependencies(equations, whole.arguments, whole.closed_over)

    def is_pairwise(variable: Any) -> bool:
        names = depends_on(variable)
        if not names:  # a number stays in the function, where the compiler can fold it
            return variable.aval.shape == ()
        return "score" in names or {"query", "key"} <= names

    # Whatever the pairwise equations read, and is not pairwise itself, becomes a term.
    candidates = [equation for equation in equations if is_pairwise(equation.outvars[0])]
    pairwise_equations = _equations_needed_for([whole.result], candidates)
    variables = _variables_read(pairwise_equations, whole.result)
    term_variables = [variable for variable in variables if not is_pairwise(variable)]
    recipes = [
        _Recipe(_equations_needed_for([variable], equations), variable, depends_on(variable))
        for variable in term_variables
    ]
    term_axes = tuple(_axis_letters(recipe) for recipe in recipes)

    arguments = whole.arguments[0], *term_variables  # the score, and then the terms

    def pairwise_part(*values: Array) -> Array:
        inputs = dict(zip(arguments, values, strict=True))
        return retrace.evaluate(pairwise_equations, inputs, [whole.result])[0]

    types = [jax.ShapeDtypeStruct(each.aval.shape, each.aval.dtype) for each in arguments]
    with retrace.on_no_mesh():
        jaxpr = jax.make_jaxpr(pairwise_part)(*types).jaxpr
        unhashed = Pairwise(jaxpr, whole, recipes, fingerprint="", term_axes=term_axes)
        # Hashing `unhashed`, and not `pairwise_part`, traces the custom derivatives that its jaxpr
        # holds now, while the user's `shard_map` is still in force.
        fingerprint = _fingerprint(unhashed, types)
    return dataclasses.replace(unhashed, fingerprint=fingerprint), closed_over


def _trace(
    function: Callable[..., Array], score_dtype: Any
) -> tuple[WholeFunction, tuple[Array, ...]]:
    """Traces a function of one logit, and returns it with the arrays that it closes over.

    An array that depends on no argument is computed here, and counts as closed over.
    """
    score = jax.ShapeDtypeStruct((), score_dtype)
    indices = [jax.ShapeDtypeStruct((), jnp.int32) for _ in Indices._fields]
    # Without `jit`, `jax.numpy` traces to plain operations. A new lambda is in no trace cache.
    with jax.disable_jit():
        traced = jax.make_jaxpr(lambda *arguments: function(*arguments))(score, *indices)
    jaxpr: Any = traced.jaxpr
    depends_on = _find_dependencies(jaxpr.eqns, jaxpr.invars, jaxpr.constvars)

    def is_fixed(variable: Any) -> bool:
        return depends_on(variable) == {"array"}

    varying = [
        equation
        for equation in jaxpr.eqns
        if not equation.outvars or not is_fixed(equation.outvars[0])
    ]
    _refuse_side_effects(jaxpr, varying)
    (result,) = jaxpr.outvars
    varying = _equations_needed_for([result], varying)

    fixed = [variable for variable in _variables_read(varying, result) if is_fixed(variable)]
    constants = dict(zip(jaxpr.constvars, map(on_every_device, traced.consts), strict=True))
    fixed_values = retrace.evaluate(_equations_needed_for(fixed, jaxpr.eqns), constants, fixed)
    whole = WholeFunction(jaxpr.invars, closed_over=fixed, equations=varying, result=result)
    return whole, tuple(map(jnp.asarray, fixed_values))


def _refuse_side_effects(jaxpr: Any, varying: Sequence[Any]) -> None:
    """Raises if the function has a side effect. `varying` are the equations that run per logit."""
    # Naming a `shard_map`'s axis, as `axis_index` does, is an effect to JAX. It is harmless in an
    # equation that is computed once, outside the kernel.
    effects = {effect for effect in jaxpr.effects if type(effect).__name__ != "NamedAxisEffect"}
    effects = effects.union(*(equation.effects for equation in varying))
    if effects:
        raise TypeError(
            "Expected a mask or score function with no side effects, since it runs inside a "
            f"kernel, got one with {', '.join(map(str, effects))}. Make that call outside it."
        )


def _without_chained_lookups(whole: WholeFunction, shape: Shape) -> list[Any]:
    """Returns the equations, with `table[i][j]` as one lookup where that saves memory."""
    sizes = dict(zip(Indices._fields, shape, strict=True))
    depends_on = _find_dependencies(whole.equations, whole.arguments, whole.closed_over)

    def copies_in_a_term(variable: Any) -> int:
        return math.prod(sizes.get(name, 1) for name in depends_on(variable))

    return retrace.merge_chained_lookups(whole.equations, copies_in_a_term)


def _axis_letters(recipe: _Recipe) -> str:
    """Returns the letters of the axes along which a term differs."""
    pairs = zip(Indices._fields, "bnts", strict=True)
    return "".join(letter for name, letter in pairs if name in recipe.depends_on)


def _find_dependencies(
    equations: Sequence[Any], arguments: Sequence[Any], arrays: Sequence[Any]
) -> _Dependencies:
    """Returns a function that gives the names of what a variable depends on.

    The names are "score", the fields of `Indices`, and "array". The last stands for any of
    `arrays`, and for the output of any equation that makes an array or has an effect. So a variable
    that has no names is a constant number.
    """
    names = "score", *Indices._fields
    dependencies = {
        variable: frozenset({name}) for variable, name in zip(arguments, names, strict=True)
    }
    dependencies |= dict.fromkeys(arrays, frozenset({"array"}))

    def depends_on(variable: Any) -> frozenset[str]:
        return frozenset() if isinstance(variable, core.Literal) else dependencies[variable]

    for equation in equations:
        inherited = frozenset[str]().union(*map(depends_on, equation.invars))
        if equation.effects or any(variable.aval.shape for variable in equation.outvars):
            inherited |= {"array"}
        dependencies |= dict.fromkeys(equation.outvars, inherited)
    return depends_on


def _variables_read(equations: Sequence[Any], result: Any) -> list[Any]:
    """Returns each variable that the equations read, and then `result`, once and in order."""
    read = [variable for equation in equations for variable in equation.invars]
    variables = [each for each in (*read, result) if not isinstance(each, core.Literal)]
    return list(dict.fromkeys(variables))


def _equations_needed_for(results: Sequence[Any], equations: Sequence[Any]) -> list[Any]:
    """Returns the equations on which these variables depend, in their order."""
    wanted_ids = set(map(id, results))
    needed = []
    for equation in reversed(equations):
        if any(id(variable) in wanted_ids for variable in equation.outvars):
            wanted_ids.update(map(id, equation.invars))
            needed.append(equation)
    return needed[::-1]


def _fingerprint(function: Callable[..., Array], types: list[jax.ShapeDtypeStruct]) -> str:
    """Hashes a function's operations, its constants, and any custom derivatives."""

    def with_derivative(*values: Array) -> Any:
        result, pull_back = jax.vjp(function, *values)
        return pull_back(result), result

    traced = jax.make_jaxpr(function)(*types)
    # A custom derivative is not in a function's text, and nor are the values of inner constants.
    has_custom_derivative = any(name in str(traced) for name in ("custom_jvp", "custom_vjp"))
    if has_custom_derivative and jnp.issubdtype(traced.out_avals[0].dtype, jnp.floating):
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
    """Yields every constant and literal of a jaxpr, and of the jaxprs inside it."""
    yield from getattr(jaxpr, "consts", ())
    for equation in jaxpr.eqns:
        for variable in equation.invars:
            if isinstance(variable, core.Literal):
                yield variable.val
        for parameter in jax.tree.leaves(equation.params):
            if hasattr(parameter, "eqns"):
                yield from _constants(parameter)


def call_and_check(name: str, function: Callable[..., Any], kind: Any, *arguments: Array) -> Array:
    """Calls a user's function, and raises unless it returns a single value of the right kind.

    Args:
      name: What errors call the function, such as "mask_mod".
      function: The user's function.
      kind: The kind of dtype that it must return: `jnp.bool` or `jnp.number`.
      *arguments: Its arguments, for one logit.
    """
    try:
        with jax.numpy_dtype_promotion("standard"), _refusing_new_parameters(name):
            result = function(*arguments)
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
        error.add_note(
            f"{name} is traced by JAX. Use &, |, ~ and jnp.where in the place of and, or, not and "
            "if, and make a NumPy array a JAX array before you index it."
        )
        raise

    array = jnp.asarray(result) if isinstance(result, (Array, np.generic, int, float)) else None
    if array is None or array.shape or not jnp.issubdtype(array.dtype, kind):
        wanted = "boolean" if kind is jnp.bool else "number"
        got = repr(result) if array is None else f"{array.dtype} {array.shape}"
        raise TypeError(
            f"Expected {name} to return one {wanted}, got {got}. Write it for a single logit."
        )
    return array


def _refusing_new_parameters(name: str) -> contextlib.AbstractContextManager[None]:
    """Returns a context that raises if a Linen module makes parameters inside a user's function.

    Such a module would keep the function's tracers. If Flax is not loaded, there can be no module.
    """

    def count_parameters(module: Any) -> int:
        return len(jax.tree.leaves(module.variables.get("params"))) if module.scope else 0

    def intercept(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        count_before = count_parameters(context.module)
        result = method(*args, **kwargs)
        if count_parameters(context.module) > count_before:
            raise TypeError(
                f"Expected {name} to use only parameters that exist, got a "
                f"{type(context.module).__name__} that makes its own inside it. Make the module "
                f"outside {name}, and call it once there, as on `jnp.zeros(…)`."
            )
        return result

    linen = sys.modules.get("flax.linen")
    return linen.intercept_methods(intercept) if linen else contextlib.nullcontext()


def on_every_device(array: Any) -> Any:
    """Replicates an array that is sharded along explicit mesh axes, and leaves any other alone.

    JAX refuses to index such a sharded array unless it is told how to shard the result.
    """
    sharding = jax.typeof(array).sharding
    if not (any(sharding.spec.partitions) or sharding.spec.reduced):
        return array
    return jax.sharding.reshard(array, sharding.update(spec=jax.sharding.PartitionSpec()))


def look_up_with_broadcast(array: Array, *indices: Array) -> Array:
    """Returns `array[indices]`, where an axis of size 1 broadcasts.

    The index of such an axis is not read, so that no term gets that axis.
    """
    pairs = zip(array.shape, indices, strict=False)
    return array[tuple(0 if size == 1 else index for size, index in pairs)]
