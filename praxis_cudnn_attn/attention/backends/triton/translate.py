"""Writes a pairwise function, and its derivatives, as Triton source.

Each written function takes `(score, d_logit, at, q, kv, spec)`, of which the first two are tiles.
16-bit floats are held as float32, as XLA's fusions hold them.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from praxis_cudnn_attn.attention import retrace
from praxis_cudnn_attn.attention.backends.triton.scalars import Scalars, UnsupportedError
from praxis_cudnn_attn.attention.pairwise import Pairwise

# By JAX's name for an operation. The helpers without `tl.` are in `operations`.
_EXPRESSIONS = {
    "add": "{} + {}", "add_any": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "neg": "-{}",
    "rem": "{} % {}", "square": "{0} * {0}", "abs": "tl.abs({})", "sign": "sign({})",
    "eq": "{} == {}", "ne": "{} != {}", "lt": "{} < {}", "le": "{} <= {}", "gt": "{} > {}",
    "ge": "{} >= {}", "and": "{} & {}", "or": "{} | {}", "xor": "{} ^ {}",
    "fmuladd": "{} * {} + {}", "not": "inverted({})",
    "shift_left": "shifted_left({}, {})", "shift_right_arithmetic": "shifted_right({}, {})",
    "shift_right_logical": "shifted_right_with_zeros({}, {})",
    "max": "larger({}, {})", "min": "smaller({}, {})", "clamp": "smaller(larger({1}, {0}), {2})",
    "floor": "tl.floor({})", "ceil": "tl.ceil({})", "is_finite": "tl.abs({}) < float('inf')",
    "exp": "tl.exp({})", "exp2": "tl.exp2({})", "expm1": "expm1({})", "log": "tl.log({})",
    "log1p": "log1p({})", "sqrt": "tl.sqrt_rn({})", "rsqrt": "tl.rsqrt({})", "pow": "power({}, {})",
    "sin": "tl.sin({})", "cos": "tl.cos({})", "erf": "tl.erf({})", "tanh": "tanh({}, False)",
    "tan": "tl.sin({0}) / tl.cos({0})", "erfc": "erfc({})", "log2": "tl.log2({})",
    "sinh": "(expm1({0}) - expm1(-{0})) / 2", "cosh": "(tl.exp({0}) + tl.exp(-{0})) / 2",
    "logistic": "1 / (1 + tl.exp(-{}))", "one_minus_square": "1 - {0} * {0}",
    "stop_gradient": "{}", "copy": "{}", "broadcast_in_dim": "{}", "reshape": "{}",
}  # fmt: skip
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2")


class Site(NamedTuple):
    """A place where a function reads a float from a term, and so where a gradient arises."""

    number: int  # among the function's lookups
    term: int
    place: int | None  # into the term's table, unless it differs from logit to logit


@dataclasses.dataclass(frozen=True)
class Translation:
    value: str  # the source of the function itself
    pull_back: str  # of the score's gradient; empty for a mask function
    sites: dict[Site, str]  # of a lookup's gradient, and its index
    # A lookup at a fixed index loads a row or a column of a tile, and any other a whole tile.
    line_loads: int
    tile_loads: int


@functools.cache
@retrace.on_no_mesh()
def translated(function: Pairwise) -> Translation:
    """Raises `UnsupportedError` if the kernel cannot take one of its operations."""
    run = Scalars(function, {})
    is_mask = function.jaxpr.outvars[0].aval.dtype == np.bool_
    value = _source(lambda score, _: [run(score)], "0" if is_mask else "spec.mask_terms")
    line_loads = sum(isinstance(index, int) for _, index in run.lookups)
    loads = line_loads, len(run.lookups) - line_loads
    if is_mask:
        return Translation(value, "", {}, *loads)

    def by_score(score: Array, d_logit: Array) -> Sequence[Array]:
        return jax.vjp(Scalars(function, {}), score)[1](d_logit)

    def by_lookup(number: int, score: Array, d_logit: Array) -> Sequence[Array]:
        def nudged(nudge: Array) -> tuple[Array, Array]:
            run = Scalars(function, {number: nudge})
            return run(score), jnp.int32(run.lookups[number].index)

        _, pull_back, index = jax.vjp(nudged, jnp.float32(0), has_aux=True)
        return *pull_back(d_logit), index

    sites = [
        Site(number, term, index if isinstance(index, int) else None)
        for number, (term, index) in enumerate(run.lookups)
        if jnp.issubdtype(function.term_types[term].dtype, jnp.floating)
    ]
    by_site = {site: _source(functools.partial(by_lookup, site.number)) for site in sites}
    return Translation(value, _source(by_score), by_site, *loads)


def _source(
    function: Callable[[Array, Array], Sequence[Array]], first_term: str = "spec.mask_terms"
) -> str:
    """The body of a Triton function whose terms start at `first_term`, among the call's."""
    tile = jax.ShapeDtypeStruct((), jnp.float32)
    writer = _Writer(first_term)
    results = writer.write(jax.make_jaxpr(function)(tile, tile), ["score", "d_logit"])
    return "\n".join([*writer.lines, f"return {', '.join(results)}"])


class _Writer:
    def __init__(self, first_term: str) -> None:
        self._first_term = first_term
        self.lines: list[str] = []
        self._names = (f"x{number}" for number in itertools.count())

    def write(self, traced: Any, arguments: Sequence[str]) -> list[str]:
        """Adds the lines for a jaxpr, and returns the names of its results."""
        jaxpr: Any = getattr(traced, "jaxpr", traced)
        names = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, value in zip(jaxpr.constvars, getattr(traced, "consts", ()), strict=True):
            names[variable] = self._constant(value, variable.aval)

        def name(value: Any) -> str:
            is_literal = isinstance(value, core.Literal)
            return self._constant(value.val, value.aval) if is_literal else names[value]

        for equation in jaxpr.eqns:
            inner: list[Any] = list(core.jaxprs_in_params(equation.params))
            for value in (*equation.invars, *equation.outvars):
                if value.aval.shape or any(v.aval.shape for one in inner for v in one.constvars):
                    raise UnsupportedError(equation)
                if _type(value.aval.dtype) is None:
                    raise UnsupportedError(equation, f" on {value.aval.dtype}")
            inputs = list(map(name, equation.invars))
            if equation.primitive.name in _CALLS:
                body = equation.params.get("call_jaxpr") or equation.params["jaxpr"]
                results = self.write(body, inputs)
            elif equation.primitive.name == "cond":  # a tile takes every branch
                cases = [self.write(one, inputs[1:]) for one in equation.params["branches"]]
                results = [
                    self._assign(_choice(inputs[0], *one)) for one in zip(*cases, strict=True)
                ]
            else:
                results = [self._assign(_expression(equation, inputs, self._first_term))]
            names |= zip(equation.outvars, results, strict=True)
        return list(map(name, jaxpr.outvars))

    def _constant(self, value: Any, aval: Any) -> str:
        number = np.asarray(value, aval.dtype).item()
        text = f"float('{float(number)!r}')" if _is_float(aval.dtype) else repr(number)
        return self._assign(f"tl.full((1, 1), {text}, {_type(aval.dtype)})")

    def _assign(self, expression: str) -> str:
        self.lines.append(f"{(name := next(self._names))} = {expression}")
        return name


def _expression(equation: Any, inputs: list[str], first_term: str) -> str:
    name, parameters = equation.primitive.name, equation.params
    dtype = equation.outvars[0].aval.dtype
    if name == "lookup":
        index, term = equation.invars[0], parameters["term"]
        place = int(index.val) if isinstance(index, core.Literal) else inputs[0]
        where = f"at, {first_term} + {term}, {place}"
        conversion = " != 0" if dtype == np.bool_ else f".to({_type(dtype)})"
        return f"look_up({where}, q, kv, spec){conversion}"
    if name == "convert_element_type":
        rounding = f".to(tl.{dtype.name})" if _is_float(dtype) and dtype.itemsize == 2 else ""
        if dtype == np.bool_:
            return f"{inputs[0]} != 0"
        return f"{inputs[0]}.to({_type(dtype)}){rounding}.to({_type(dtype)})"
    if name == "bitcast_convert_type" and dtype.itemsize == 4:
        return f"{inputs[0]}.to({_type(dtype)}, bitcast=True)"
    if name in ("empty", "empty2"):  # what a branch saves for another branch's derivative
        return f"tl.full((1, 1), 0, {_type(dtype)})"
    if name == "select_n":
        return _choice(*inputs)
    if name == "div":  # Triton's own `/` is not rounded exactly, which a `floor` would show
        return ("tl.div_rn({}, {})" if _is_float(dtype) else "{} // {}").format(*inputs)
    if name == "round":
        return f"rounded({inputs[0]}, {parameters['rounding_method'].name == 'TO_NEAREST_EVEN'})"
    if name == "integer_pow":
        product = " * ".join(inputs * abs(parameters["y"])) or f"tl.full((1, 1), 1, {_type(dtype)})"
        return f"1 / ({product})" if parameters["y"] < 0 else product
    if name == "polynomial":  # its coefficients start with the constant
        x, *coefficients = inputs
        return functools.reduce(lambda rest, one: f"{one} + {x} * ({rest})", coefficients[::-1])
    if name in ("max", "min") and dtype == np.bool_:
        name = "or" if name == "max" else "and"
    if name not in _EXPRESSIONS:
        raise UnsupportedError(equation)
    return _EXPRESSIONS[name].format(*inputs)


def _choice(index: str, first: str, *others: str) -> str:
    """The index may be a boolean."""
    chosen = first
    for number, other in enumerate(others):
        chosen = f"tl.where({index}.to(tl.int32) > {number}, {other}, {chosen})"
    return chosen


def _is_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def _type(dtype: Any) -> str | None:
    """The type in which Triton holds it, if there is one."""
    if dtype.name in ("bfloat16", "float16", "float32"):
        return "tl.float32"
    if jnp.issubdtype(dtype, jnp.integer) and jnp.iinfo(dtype).bits >= 8:
        return f"tl.{dtype.name}"
    return "tl.int1" if dtype.name == "bool" else None
