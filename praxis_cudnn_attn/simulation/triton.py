"""Runs a Triton program's own source on the CPU, in Triton's interpreter.

The interpreter is taught what it lacks of a GPU: bfloat16, TF32, CUDA's functions of floats, and a
few instructions. It is also stricter than one. Results start as NaN, and it is an error to touch
memory outside the arrays, or to do what LLVM leaves undefined.
"""

import contextlib
import ctypes
import dataclasses
import functools
import hashlib
import math
import re
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from praxis_cudnn_attn.compat import changes
from praxis_cudnn_attn.compat.private import Private
from praxis_cudnn_attn.simulation import ffi

type _Buffer = tuple[int, int, np.dtype[Any]]  # address, bytes and dtype

_INTERPRETER = "triton.runtime.interpreter"
_BUILDER, _HANDLE, _FUNCTION, _PATCH_LANGUAGE = (
    Private(_INTERPRETER, name)
    for name in ("interpreter_builder", "TensorHandle", "InterpretedFunction", "_patch_lang")
)
_TYPE_NAMES = {"bool": "int1"}
_TF32_BITS = np.uint32(0xFFFFE000)
_LIBDEVICE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log1p", "pow")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: getattr(np, name) for name in ("floor", "ceil", "rint", "fmod")},
    "mul_rn": np.multiply,
    "div_rn": np.divide,
    "sqrt_rn": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "round": lambda x: np.trunc(x + np.copysign(np.nextafter(0.5, 0), x)),
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "erfc": np.vectorize(math.erfc, otypes=[np.float64]),
}

_lock = threading.Lock()  # the interpreter works by patching Triton's own modules


def triton_call(
    *inputs: Array, kernel: Any, grid: tuple[int], spec: Any, **options: Any
) -> Sequence[Array]:
    """Stands in for `jax_triton.triton_call`."""
    results = options.get("out_type") or options["out_shape"]
    result_count = len(results)
    layouts = [(array.shape, np.dtype(array.dtype)) for array in (*inputs, *results)]
    description = f"{kernel.__name__} {kernel.src} {grid} {spec} {layouts}"
    name = f"interpreted_triton_{hashlib.sha256(description.encode()).hexdigest()[:16]}"

    def run(call: ffi.Call) -> None:
        buffers = [(*one, dtype) for one, (_, dtype) in zip(call.buffers, layouts, strict=True)]
        for address, size, _ in buffers[-result_count:]:
            ctypes.memset(address, 0 if options["zeroed_outputs"] else 0xFF, size)
        interpret(kernel, range(grid[0]), spec, buffers)

    ffi.register(name, run)
    return jax.ffi.ffi_call(name, tuple(results))(*inputs)


def interpret(kernel: Any, programs: Sequence[int], spec: Any, buffers: list[_Buffer]) -> None:
    """Runs the copies of `kernel` that have these numbers."""
    import triton.language as tl

    spans = [(address, address + size) for address, size, _ in buffers]
    with _lock, _interpreting(kernel, spans) as builder, np.errstate(all="ignore"):
        pointers = []
        for address, _, dtype in buffers:
            kind = tl.pointer_type(getattr(tl, _TYPE_NAMES.get(dtype.name, dtype.name)))
            pointers.append(tl.tensor(_HANDLE.get()(np.array([address], np.uint64), kind), kind))
        builder.set_grid_dim(max(programs) + 1, 1, 1)
        for program in programs:
            builder.set_grid_idx(program, 0, 0)
            kernel(*pointers, spec)


@contextlib.contextmanager
def _interpreting(kernel: Any, spans: list[tuple[int, int]]) -> Iterator[Any]:
    import triton.language as tl
    from triton.language.extra.cuda import libdevice

    changes.record(str(_BUILDER))
    # The interpreter patches the modules in a function's globals. Our kernels use `tl`, and
    # Triton's own functions use `tl.core`, so it is shown a function that has both.
    sees_both = types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core})
    builder, scope = _BUILDER.get(), _PATCH_LANGUAGE.get()(sees_both)
    try:
        mended = _AsOnAGpu(builder, spans)
        for name in vars(_AsOnAGpu):
            if hasattr(builder, name) and not name.startswith("_"):
                scope.set_attr(builder, name, getattr(mended, name))
        # Integers wrap, as on a GPU. Checking each sum would take most of the time.
        scope.set_attr(
            builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)
        )
        for name, function in _LIBDEVICE.items():
            scope.set_attr(libdevice, name, functools.partial(_from_libdevice, function))
        scope.set_attr(tl.tensor, "__index__", lambda scalar: scalar.handle.data.item())
        scope.set_attr(type(kernel), "__call__", lambda jit, *a, **k: _rewritten(jit.fn)(*a, **k))
        yield builder
    finally:
        scope.restore()


@functools.cache
def _rewritten(function: Any) -> Any:
    return _FUNCTION.get()(function).rewrite()


def _from_libdevice(function: Callable[..., Any], *tensors: Any) -> Any:
    """Rounded once, from float64. The real ones have no version for two different types."""
    import triton.language as tl

    (kind,) = {one.dtype for one in tensors}
    arrays = [one.handle.data for one in tensors]
    found = function(*(one.astype(np.float64) for one in arrays)).astype(arrays[0].dtype)
    return tl.tensor(_HANDLE.get()(found, kind), tl.block_type(kind, list(found.shape)))


class _AsOnAGpu:
    """Replacements for the methods of the interpreter's builder that have the same names."""

    def __init__(self, builder: Any, spans: list[tuple[int, int]]) -> None:
        self._builder, self._stock, self._spans = builder, type(builder), spans
        self._handle = _HANDLE.get()

    def cast_impl(self, source: Any, kind: Any) -> Any:
        if source.dtype.scalar.is_fp8e4nv():
            numbers = source.data.view(jnp.float8_e4m3fn)
            return self._handle(
                numbers.astype(kind.scalar.name.replace("fp", "float")), kind.scalar
            )
        if kind.scalar.is_bf16():
            return self._handle(_numbers(source).astype(jnp.bfloat16).view(np.uint16), kind.scalar)
        if source.dtype.scalar.is_bf16() and kind.scalar.is_fp32():
            return self._handle(_numbers(source), kind.scalar)
        if source.dtype.scalar.is_floating() and kind.scalar.is_int():
            bits, is_signed = kind.scalar.primitive_bitwidth, kind.scalar.is_int_signed()
            whole, end = np.trunc(source.data.astype(np.float64)), 2.0 ** (bits - is_signed)
            if not np.all((whole >= -end * is_signed) & (whole < end)):
                raise ArithmeticError("The Triton program made a cast that LLVM leaves undefined.")
        return self._stock.cast_impl(self._builder, source, kind)

    def create_fp_to_fp(self, source: Any, kind: Any, rounding: Any) -> Any:
        return self.cast_impl(source, kind)

    def create_idiv(self, left: Any, right: Any) -> Any:
        if not right.data.all():
            raise ArithmeticError("The Triton program divided an integer by 0.")
        return self._stock.create_idiv(self._builder, left, right)

    def create_dot(self, left: Any, right: Any, total: Any, precision: Any, _: int) -> Any:
        sides = [_numbers(left), _numbers(right)]
        if left.dtype.scalar.is_fp32() and precision.name == "TF32":
            sides = [(side.view(np.uint32) & _TF32_BITS).view(np.float32) for side in sides]
        return self._handle(sides[0] @ sides[1] + total.data, total.dtype.scalar)

    def create_inline_asm(self, code: str, _: str, values: list[Any], *__: Any) -> Any:
        import triton.language as tl

        numbers = [value.data for value in values]
        if code.startswith("tanh.approx.f32"):
            # PTX promises a relative error of 2⁻¹¹, which is that of rounding to 11 bits.
            rounded = (np.tanh(numbers[0]).view(np.uint32) + np.uint32(0x1000)) & _TF32_BITS
            found = rounded.view(np.float32)
        elif code.startswith("fma.rn.sat.f32"):  # it makes a NaN 0
            exact = numbers[0].astype(np.float64) * numbers[1] + numbers[2]
            found = np.fmin(np.fmax(exact, 0), 1).astype(np.float32)
        elif code.startswith("shfl.sync.idx.b32"):  # of a number that every thread has
            found = numbers[0]
        elif bits := re.search(r"ld\.global\.nc\.u(\d+)", code):
            kind = np.dtype(f"uint{bits[1]}")
            addresses = numbers[0] + kind.itemsize * numbers[1].astype(np.int64)
            found = self._loaded(addresses, kind).astype(np.int32)
        else:
            raise NotImplementedError(f"The emulator does not know the instruction {code!r}.")
        result = self._handle(found, getattr(tl, found.dtype.name))
        return type("Call", (), {"get_result": staticmethod(lambda _: result)})

    def create_atomic_rmw(
        self, operation: Any, pointers: Any, value: Any, mask: Any, *rest: Any
    ) -> Any:
        self._check(pointers, mask)
        return self._stock.create_atomic_rmw(self._builder, operation, pointers, value, mask, *rest)

    def create_masked_load(self, pointers: Any, mask: Any, *rest: Any) -> Any:
        self._check(pointers, mask)
        return self._stock.create_masked_load(self._builder, pointers, mask, *rest)

    def create_masked_store(self, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        self._check(pointers, mask)
        return self._stock.create_masked_store(self._builder, pointers, value, mask, *rest)

    def _loaded(self, addresses: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
        self._check_addresses(addresses)
        lowest, size = int(addresses.min()), int(np.ptp(addresses)) + dtype.itemsize
        memory = np.frombuffer((ctypes.c_char * size).from_address(lowest), dtype)
        return memory[(addresses - lowest) // dtype.itemsize]

    def _check(self, pointers: Any, mask: Any) -> None:
        self._check_addresses(pointers.data[mask.data.astype(bool)])  # it may come as integers

    def _check_addresses(self, touched: NDArray[Any]) -> None:
        if touched.size:
            lowest, highest = int(touched.min()), int(touched.max())
            if not any(start <= lowest and highest < end for start, end in self._spans):
                raise IndexError("The Triton program reached outside its arrays.")


def _numbers(handle: Any) -> NDArray[np.float32]:
    """The interpreter holds bfloat16 as integers."""
    data = handle.data.view(jnp.bfloat16) if handle.dtype.scalar.is_bf16() else handle.data
    return np.asarray(data, np.float32)
