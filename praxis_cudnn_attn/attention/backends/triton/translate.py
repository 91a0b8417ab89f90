"""Writes a pairwise function, and its derivatives, as Triton source.

Each written function takes `(score, d_logit, at, q, kv, spec)`. The first two are tiles, `at` is
the `addressing.Arrays` at the program's head, and `q` and `kv` are the tile's spans.

An operation gives `jax.numpy`'s result, or is refused. So floats go through CUDA's own functions,
as in XLA, no product is fused with a sum, and a 16-bit float, which is held as float32, is rounded
after each operation.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from praxis_cudnn_attn.attention.backends.triton.scalars import Lookup, ScalarRun, UnsupportedError
from praxis_cudnn_attn.attention.functions import retrace
from praxis_cudnn_attn.attention.functions.pairwise import Pairwise

# The source for each of JAX's primitives. The helpers that name no module are in `operations`.
_EXPRESSIONS = {
    "add": "{} + {}", "add_any": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "neg": "-{}",
    "div": "quotient({}, {})", "rem": "remainder({}, {})", "abs": "tl.abs({})", "sign": "sign({})",
    "eq": "{} == {}", "ne": "{} != {}", "lt": "{} < {}", "le": "{} <= {}", "gt": "{} > {}",
    "ge": "{} >= {}", "and": "{} & {}", "or": "{} | {}", "xor": "{} ^ {}", "not": "inverted({})",
    "shift_left": "shifted_left({}, {})", "shift_right_arithmetic": "shifted_right({}, {})",
    "shift_right_logical": "shifted_right_with_zeros({}, {})",
    "max": "larger({}, {})", "min": "smaller({}, {})", "clamp": "smaller(larger({1}, {0}), {2})",
    "is_finite": "tl.abs({}) < float('inf')",
    "stop_gradient": "{}", "copy": "{}", "broadcast_in_dim": "{}", "reshape": "{}",
}  # fmt: skip
# These add to that table, or overrule it, for inputs that are floats or booleans.
_LIBDEVICE = "floor ceil exp exp2 expm1 log log2 log1p rsqrt sin cos tan sinh cosh tanh erf erfc"
_ON_FLOATS = {name: f"libdevice.{name}({{}})" for name in _LIBDEVICE.split()} | {
    "mul": "libdevice.mul_rn({}, {})",
    "div": "libdevice.div_rn({}, {})",
    "rem": "libdevice.fmod({}, {})",
    "pow": "libdevice.pow({0}, {1}.to({0}.dtype))",
    "sqrt": "libdevice.sqrt_rn({})",
    "neg": "{} * -1",  # Triton's own is 0 - x, which loses the sign of a zero
    "fmuladd": "{} * {} + {}",
    "one_minus_square": "(1 - {0}) * (1 + {0})",
}
_ON_BOOLEANS = {"max": "{} | {}", "min": "{} & {}"}
# The primitives that only call another jaxpr, which is written out in their place.
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2")


class Site(NamedTuple):
    """Where a function reads floats from a term, and so where a gradient arises.

    A site is either one lookup whose index differs from logit to logit, or else all of the term's
    lookups at fixed indices.
    """

    lookups: tuple[int, ...]  # their numbers, among all of the function's lookups
    term: int
    fixed_indices: tuple[int, ...]  # flat ones, into the term's table. Empty if the index differs


@dataclasses.dataclass(frozen=True)
class Translation:
    """The bodies of the Triton functions for one pairwise function.

    Attributes:
      value: The function itself.
      pull_back: The gradient of its score. It is empty for a mask function.
      sites: For each site, the function that returns the gradient of each of its lookups, and then
        the index of the first lookup.
      line_loads: How many of its lookups load a row or a column of a tile. Triton keeps these in
        flight, in shared memory.
      tile_loads: How many load a whole tile in that way.
    """

    value: str
    pull_back: str
    sites: dict[Site, str]
    line_loads: int
    tile_loads: int


@functools.cache
@retrace.on_no_mesh()
def to_triton(function: Pairwise) -> Translation:
    """Translates a mask function, or a score function and its derivatives.

    Raises:
      UnsupportedError: If the kernel cannot take one of the function's operations.
    """
    is_mask = function.jaxpr.outvars[0].aval.dtype == np.bool_
    first_term = "0" if is_mask else "spec.mask_terms"
    run = ScalarRun(function, nudges={})
    value = _source(lambda score, _: [run(score)], first_term)

    in_flight = [lookup for lookup in run.lookups if not lookup.is_light]
    line_loads = sum(lookup.is_fixed for lookup in in_flight)
    tile_loads = len(in_flight) - line_loads
    if is_mask:
        return Translation(value, "", {}, line_loads, tile_loads)

    sites = {}
    for site in _find_sites(function, run.lookups):
        sites[site] = _source(functools.partial(_site_gradients, function, site), first_term)
    pull_back = _source(functools.partial(_score_gradient, function), first_term)
    return Translation(value, pull_back, sites, line_loads, tile_loads)


def _score_gradient(function: Pairwise, score: Array, d_logit: Array) -> Sequence[Array]:
    """Returns a tuple that holds the gradient of one logit's score."""
    _, pull_back = jax.vjp(ScalarRun(function, nudges={}), score)
    return pull_back(d_logit)


def _site_gradients(
    function: Pairwise, site: Site, score: Array, d_logit: Array
) -> Sequence[Array]:
    """Returns, for one logit, the gradient of each of a site's lookups and then the first's index.

    JAX cannot differentiate a lookup, so it differentiates by a zero that is added to each.
    """

    def logit_and_index(*nudges: Array) -> tuple[Array, Array]:
        run = ScalarRun(function, nudges=dict(zip(site.lookups, nudges, strict=True)))
        logit = run(score)
        first_lookup = run.lookups[site.lookups[0]]
        return logit, jnp.asarray(first_lookup.index, jnp.int32)

    zeros = [jnp.float32(0)] * len(site.lookups)
    _, pull_back, index = jax.vjp(logit_and_index, *zeros, has_aux=True)
    return *pull_back(d_logit), index


def _find_sites(function: Pairwise, lookups: Sequence[Lookup]) -> Iterator[Site]:
    """Groups the lookups into sites, for each of the function's terms that holds floats."""
    for term, term_type in enumerate(function.term_types):
        if not _is_float(term_type.dtype):
            continue
        numbers = [number for number, lookup in enumerate(lookups) if lookup.term == term]
        fixed = tuple(number for number in numbers if lookups[number].is_fixed)
        if fixed:
            yield Site(fixed, term, tuple(lookups[number].index for number in fixed))
        for number in numbers:
            if number not in fixed:
                yield Site((number,), term, ())


def _source(function: Callable[[Array, Array], Sequence[Array]], first_term: str) -> str:
    """Traces `function(score, d_logit)`, and returns it as the body of a Triton function.

    `first_term` is an expression for the number of its first term, among all those of the call.
    """
    scalar = jax.ShapeDtypeStruct((), jnp.float32)
    traced = jax.make_jaxpr(function)(scalar, scalar)
    writer = _Writer(first_term)
    results = writer.write(traced, ["score", "d_logit"])
    return "\n".join([*writer.lines, f"return {', '.join(results)}"])


class _Writer:
    """Writes jaxprs of scalars as `lines` of Triton source, each of which assigns a new variable.

    Its methods take and return the names of those variables.
    """

    def __init__(self, first_term: str) -> None:
        self._first_term = first_term
        self.lines: list[str] = []
        self._names = (f"x{number}" for number in itertools.count())

    def write(self, traced: Any, arguments: Sequence[str]) -> list[str]:
        """Adds the lines for a jaxpr, closed or not, and returns the names of its results."""
        jaxpr: Any = getattr(traced, "jaxpr", traced)
        names = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, value in zip(jaxpr.constvars, getattr(traced, "consts", ()), strict=True):
            if not variable.aval.shape:  # whatever reads an array is refused below
                names[variable] = self._constant(value, variable.aval)

        def name_of(value: Any) -> str:
            if isinstance(value, core.Literal):
                return self._constant(value.val, value.aval)
            return names[value]

        for equation in jaxpr.eqns:
            _check_types(equation)
            inputs = [name_of(value) for value in equation.invars]
            results = self._equation(equation, inputs)
            names.update(zip(equation.outvars, results, strict=True))
        return [name_of(value) for value in jaxpr.outvars]

    def _equation(self, equation: Any, inputs: list[str]) -> list[str]:
        """Writes any one equation."""
        if equation.primitive.name in _CALLS:
            body = equation.params.get("call_jaxpr") or equation.params["jaxpr"]
            return self.write(body, inputs)
        if equation.primitive.name == "cond":
            # The logits of a tile may take different branches, so all of them are computed.
            index, *operands = inputs
            branches = [self.write(branch, operands) for branch in equation.params["branches"]]
            return [self._assign(_select(index, *cases)) for cases in zip(*branches, strict=True)]
        return [self._operation(equation, inputs)]

    def _operation(self, equation: Any, inputs: list[str]) -> str:
        """Writes an equation that has one result, and calls no other jaxpr."""
        name = equation.primitive.name
        dtype = equation.outvars[0].aval.dtype
        if name in ("square", "integer_pow"):
            return self._power(inputs[0], equation.params.get("y", 2), dtype)
        if name == "logistic":  # in JAX's steps, each of which rounds
            unity = _literal(1, dtype)
            decay = self._apply("exp", dtype, f"-{inputs[0]}")
            denominator = self._apply("add", dtype, unity, decay)
            return self._apply("div", dtype, unity, denominator)
        if name == "lookup":
            return self._assign(_lookup(equation, inputs[0], self._first_term))
        if name == "place":  # it is not cast to JAX's type for it, since it may need 64 bits
            return self._assign(_flat_index(inputs, **equation.params))
        return self._assign_rounded(_expression(equation, inputs), dtype)

    def _power(self, base: str, exponent: int, dtype: Any) -> str:
        """Writes an integer power by repeated squaring, as JAX does, so that it rounds alike."""
        unity = _literal(1, dtype)
        result = None
        for bit in reversed(f"{abs(exponent):b}"):
            if bit == "1":
                result = base if result is None else self._apply("mul", dtype, result, base)
            base = self._apply("mul", dtype, base, base)
        if result is None:
            result = self._assign(unity)
        return self._apply("div", dtype, unity, result) if exponent < 0 else result

    def _apply(self, primitive: str, dtype: Any, *inputs: str) -> str:
        """Writes the primitive of this name from its template."""
        return self._assign_rounded(_templates(dtype)[primitive].format(*inputs), dtype)

    def _assign_rounded(self, expression: str, dtype: Any) -> str:
        """Assigns an expression in the Triton type for `dtype`, rounding a 16-bit float first."""
        narrowing = f".to(tl.{dtype.name})" if _is_float(dtype) and dtype.itemsize == 2 else ""
        return self._assign(f"({expression}){narrowing}.to({_type(dtype)})")

    def _constant(self, value: Any, aval: Any) -> str:
        return self._assign(_literal(value, aval.dtype))

    def _assign(self, expression: str) -> str:
        name = next(self._names)
        self.lines.append(f"{name} = {expression}")
        return name


def _check_types(equation: Any) -> None:
    """Raises `UnsupportedError` if an equation works on an array, or a dtype that Triton lacks."""
    inner_jaxprs: list[Any] = list(core.jaxprs_in_params(equation.params))
    closes_over_an_array = any(
        constant.aval.shape for inner in inner_jaxprs for constant in inner.constvars
    )
    for value in (*equation.invars, *equation.outvars):
        if value.aval.shape or closes_over_an_array:
            raise UnsupportedError(equation)
        if _type(value.aval.dtype) is None:
            raise UnsupportedError(equation, f" on {value.aval.dtype}")


def _literal(value: Any, dtype: Any) -> str:
    """Returns the source for a constant, as a `[1,1]` tile."""
    number = np.asarray(value, dtype).item()
    if not _is_float(dtype):
        return f"tl.full((1, 1), {number!r}, {_type(dtype)})"
    # A float is written as its bits, since Triton would turn -0.0 into 0.
    size = max(dtype.itemsize, 4)
    bits = np.array(number, f"f{size}").view(f"i{size}").item()
    return f"tl.full((1, 1), {bits}, tl.int{8 * size}).to({_type(dtype)}, bitcast=True)"


def _lookup(equation: Any, index_name: str, first_term: str) -> str:
    """Returns the source for a `scalars.LOOKUP`, which calls a function in `logits`."""
    function = "look_up_anywhere" if equation.params["is_light"] else "look_up"
    term = f"{first_term} + {equation.params['term']}"
    operand = equation.invars[0]
    index = int(operand.val) if isinstance(operand, core.Literal) else index_name
    dtype = equation.outvars[0].aval.dtype
    return _cast(f"{function}(at, {term}, {index}, q, kv, spec)", dtype)


def _flat_index(starts: list[str], shape: tuple[int, ...], offset: int) -> str:
    """Returns the source for a `scalars.PLACE`. It has 64 bits only if the table needs them."""
    index = starts[0]
    if math.prod(shape) >= 2**31:
        index += ".to(tl.int64)"
    for start, length in zip(starts[1:], shape[1:], strict=True):
        index = f"({index}) * {length} + {start}"
    return f"{index} + {offset}"


def _expression(equation: Any, inputs: list[str]) -> str:
    """Returns the source for an operation that takes only one expression."""
    name = equation.primitive.name
    dtype = equation.outvars[0].aval.dtype
    if name in ("empty", "empty2"):  # what a branch saves for another branch's derivative
        return _literal(0, dtype)

    input_dtype = equation.invars[0].aval.dtype
    if name == "convert_element_type":
        if _is_float(input_dtype) and jnp.issubdtype(dtype, jnp.integer):
            lowest = _literal(jnp.iinfo(dtype).min, dtype)
            highest = _literal(jnp.iinfo(dtype).max, dtype)
            return f"as_integer({inputs[0]}, {lowest}, {highest})"
        return _cast(inputs[0], dtype)
    if name == "bitcast_convert_type" and dtype.itemsize == 4:
        return f"{inputs[0]}.to({_type(dtype)}, bitcast=True)"
    if name == "select_n":
        return _select(*inputs)
    if name == "round":
        to_even = equation.params["rounding_method"].name == "TO_NEAREST_EVEN"
        return f"libdevice.{'rint' if to_even else 'round'}({inputs[0]})"
    if name == "polynomial":
        return _polynomial(*inputs)

    templates = _templates(input_dtype)
    if name not in templates:
        raise UnsupportedError(equation)
    return templates[name].format(*inputs)


def _templates(dtype: Any) -> dict[str, str]:
    """Returns the source for each primitive, on inputs of this dtype."""
    if _is_float(dtype):
        return _EXPRESSIONS | _ON_FLOATS
    if dtype == np.bool_:
        return _EXPRESSIONS | _ON_BOOLEANS
    return _EXPRESSIONS


def _cast(value: str, dtype: Any) -> str:
    """Returns the source that converts a value to the Triton type for `dtype`."""
    return f"{value} != 0" if dtype == np.bool_ else f"{value}.to({_type(dtype)})"


def _select(index: str, first: str, *others: str) -> str:
    """Returns the source that picks one of several values by an index, which may be a boolean."""
    chosen = first
    for number, other in enumerate(others):
        chosen = f"tl.where({index}.to(tl.int32) > {number}, {other}, {chosen})"
    return chosen


def _polynomial(variable: str, *coefficients: str) -> str:
    """Returns the source for a polynomial, by Horner's rule. The constant is the first term."""
    expression = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        expression = f"{coefficient} + {variable} * ({expression})"
    return expression


def _is_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def _type(dtype: Any) -> str | None:
    """Returns the name of the Triton type that holds this dtype, or None if there is none."""
    if dtype.name in ("bfloat16", "float16", "float32"):
        return "tl.float32"
    if dtype.name == "float64":
        return "tl.float64"
    if jnp.issubdtype(dtype, jnp.integer) and jnp.iinfo(dtype).bits >= 8:
        return f"tl.{dtype.name}"
    return "tl.int1" if dtype.name == "bool" else None
