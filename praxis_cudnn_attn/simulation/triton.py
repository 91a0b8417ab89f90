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
type _AddressRange = tuple[int, int]  # a buffer's first address, and the one after its last

_INTERPRETER = "triton.runtime.interpreter"
_BUILDER = Private(_INTERPRETER, "interpreter_builder")
_HANDLE = Private(_INTERPRETER, "TensorHandle")
_FUNCTION = Private(_INTERPRETER, "InterpretedFunction")
_PATCH_LANGUAGE = Private(_INTERPRETER, "_patch_lang")

_TYPE_NAMES = {"bool": "int1"}  # Triton's name for a dtype, where it is not NumPy's
_TF32_BITS = np.uint32(0xFFFFE000)  # the bits of a float32 number that TF32 keeps

# Stand-ins for the functions of libdevice, which is CUDA's maths library.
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
    """Stands in for `jax_triton.triton_call`, with a custom call that interprets the kernel."""
    results = options.get("out_type") or options["out_shape"]
    result_count = len(results)
    array_types = [(array.shape, np.dtype(array.dtype)) for array in (*inputs, *results)]

    # A name keeps the first function that is registered for it, so each program needs its own.
    description = f"{kernel.__name__} {kernel.src} {grid} {spec} {array_types}"
    name = f"interpreted_triton_{hashlib.sha256(description.encode()).hexdigest()[:16]}"

    def run(call: ffi.Call) -> None:
        buffers = [
            (buffer.address, buffer.size, dtype)
            for buffer, (_, dtype) in zip(call.buffers, array_types, strict=True)
        ]
        for buffer in call.buffers[-result_count:]:
            buffer.fill(0 if options["zeroed_outputs"] else ffi.NAN_BYTE)
        interpret(kernel, range(grid[0]), spec, buffers)

    ffi.register(name, run)
    return jax.ffi.ffi_call(name, tuple(results))(*inputs)


def interpret(kernel: Any, programs: Sequence[int], spec: Any, buffers: list[_Buffer]) -> None:
    """Runs some of a kernel's programs, one after another.

    Args:
      kernel: A `triton.jit` function, which takes a pointer to each buffer and then `spec`.
      programs: The programs' numbers in the grid, which has one axis.
      spec: The kernel's compile-time constants.
      buffers: The memory of the inputs, and then of the results.
    """
    address_ranges = [(address, address + size) for address, size, _ in buffers]
    with _lock, _interpreting(kernel, address_ranges) as builder, np.errstate(all="ignore"):
        pointers = [_pointer(address, dtype) for address, _, dtype in buffers]
        builder.set_grid_dim(max(programs) + 1, 1, 1)
        for program in programs:
            builder.set_grid_idx(program, 0, 0)
            kernel(*pointers, spec)


def _pointer(address: int, dtype: np.dtype[Any]) -> Any:
    """Returns the interpreter's form of a pointer to numbers of this dtype."""
    import triton.language as tl

    element_type = getattr(tl, _TYPE_NAMES.get(dtype.name, dtype.name))
    pointer_type = tl.pointer_type(element_type)
    handle = _HANDLE.get()(np.array([address], np.uint64), pointer_type)
    return tl.tensor(handle, pointer_type)


@contextlib.contextmanager
def _interpreting(kernel: Any, address_ranges: list[_AddressRange]) -> Iterator[Any]:
    """Patches Triton so that calling a `triton.jit` function interprets it. Yields the builder.

    The *builder* is the interpreter's object that carries out each operation, in NumPy.
    """
    import triton.language as tl
    from triton.language.extra.cuda import libdevice

    def call_interpreted(jit_function: Any, *args: Any, **kwargs: Any) -> Any:
        return _rewrite_for_interpreter(jit_function.fn)(*args, **kwargs)

    changes.record(str(_BUILDER))
    builder = _BUILDER.get()
    # The interpreter patches the modules in a function's globals. Our kernels use `tl`, and
    # Triton's own functions use `tl.core`, so it is shown a function that has both.
    function_with_both = types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core})
    patches = _PATCH_LANGUAGE.get()(function_with_both)
    try:
        replacements = _AsOnAGpu(builder, address_ranges)
        for name in vars(_AsOnAGpu):
            if hasattr(builder, name) and not name.startswith("_"):
                patches.set_attr(builder, name, getattr(replacements, name))

        # Integers wrap, as on a GPU. Checking each sum would take most of the time.
        options = dataclasses.replace(builder.options, sanitize_overflow=False)
        patches.set_attr(builder, "options", options)

        for name, function in _LIBDEVICE.items():
            patches.set_attr(libdevice, name, functools.partial(_call_as_libdevice, function))
        patches.set_attr(tl.tensor, "__index__", lambda scalar: scalar.handle.data.item())
        patches.set_attr(type(kernel), "__call__", call_interpreted)
        yield builder
    finally:
        patches.restore()


@functools.cache
def _rewrite_for_interpreter(function: Any) -> Any:
    return _FUNCTION.get()(function).rewrite()


def _call_as_libdevice(function: Callable[..., Any], *tensors: Any) -> Any:
    """Applies a NumPy function to Triton tensors in float64, and rounds the result once.

    The tensors must all have one dtype, as those of libdevice's real functions must.
    """
    import triton.language as tl

    (dtype,) = {tensor.dtype for tensor in tensors}
    arrays = [tensor.handle.data for tensor in tensors]
    exact = function(*(array.astype(np.float64) for array in arrays))
    result = exact.astype(arrays[0].dtype)
    return tl.tensor(_HANDLE.get()(result, dtype), tl.block_type(dtype, list(result.shape)))


class _AsOnAGpu:
    """Replacements for the methods of the interpreter's builder that have the same names.

    They take and return *handles*, each of which has a NumPy array `data` and a Triton `dtype`.
    """

    def __init__(self, builder: Any, address_ranges: list[_AddressRange]) -> None:
        self._builder = builder
        self._original = type(builder)  # only the instance is patched
        self._address_ranges = address_ranges
        self._make_handle = _HANDLE.get()

    def cast_impl(self, source: Any, result_type: Any) -> Any:
        """Casts, with support for bfloat16 and float8, and a check of floats cast to integers."""
        from_type = source.dtype.scalar
        to_type = result_type.scalar
        if from_type.is_fp8e4nv():
            numbers = source.data.view(jnp.float8_e4m3fn)
            return self._make_handle(numbers.astype(to_type.name.replace("fp", "float")), to_type)
        if to_type.is_bf16():
            bits = _as_float32(source).astype(jnp.bfloat16).view(np.uint16)
            return self._make_handle(bits, to_type)
        if from_type.is_bf16() and to_type.is_fp32():
            return self._make_handle(_as_float32(source), to_type)

        if from_type.is_floating() and to_type.is_int():
            _check_integer_can_hold(source.data, to_type)
        return self._original.cast_impl(self._builder, source, result_type)

    def create_fp_to_fp(self, source: Any, result_type: Any, rounding: Any) -> Any:
        """Casts from one kind of float to another, whatever rounding is asked for."""
        return self.cast_impl(source, result_type)

    def create_idiv(self, left: Any, right: Any) -> Any:
        """Divides integers, and raises if any divisor is 0."""
        if not right.data.all():
            raise ArithmeticError("The Triton program divided an integer by 0.")
        return self._original.create_idiv(self._builder, left, right)

    def create_dot(self, left: Any, right: Any, total: Any, precision: Any, _: int) -> Any:
        """Returns `left @ right + total`, with float32 factors cut to TF32 if that is asked for."""
        factors = [_as_float32(left), _as_float32(right)]
        if left.dtype.scalar.is_fp32() and precision.name == "TF32":
            factors = [(factor.view(np.uint32) & _TF32_BITS).view(np.float32) for factor in factors]
        return self._make_handle(factors[0] @ factors[1] + total.data, total.dtype.scalar)

    def create_inline_asm(self, code: str, _: str, values: list[Any], *__: Any) -> Any:
        """Runs inline PTX, and returns an object whose `get_result` gives the result."""
        import triton.language as tl

        result = self._run_instruction(code, [value.data for value in values])
        handle = self._make_handle(result, getattr(tl, result.dtype.name))
        return types.SimpleNamespace(get_result=lambda _: handle)

    def create_atomic_rmw(
        self, operation: Any, pointers: Any, value: Any, mask: Any, *rest: Any
    ) -> Any:
        """Updates memory, after checking the addresses."""
        self._check_pointers(pointers, mask)
        return self._original.create_atomic_rmw(
            self._builder, operation, pointers, value, mask, *rest
        )

    def create_masked_load(self, pointers: Any, mask: Any, *rest: Any) -> Any:
        """Loads, after checking the addresses."""
        self._check_pointers(pointers, mask)
        return self._original.create_masked_load(self._builder, pointers, mask, *rest)

    def create_masked_store(self, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        """Stores, after checking the addresses."""
        self._check_pointers(pointers, mask)
        return self._original.create_masked_store(self._builder, pointers, value, mask, *rest)

    def _run_instruction(self, code: str, inputs: list[NDArray[Any]]) -> NDArray[Any]:
        """Emulates one of the few PTX instructions that our kernels write out."""
        if code.startswith("tanh.approx.f32"):
            # PTX promises a relative error of 2⁻¹¹, which is that of rounding to 11 bits.
            half_of_last_bit = np.uint32(0x1000)
            bits = (np.tanh(inputs[0]).view(np.uint32) + half_of_last_bit) & _TF32_BITS
            return bits.view(np.float32)

        if code.startswith("fma.rn.sat.f32"):  # it clips to [0, 1], and turns a NaN into 0
            exact = inputs[0].astype(np.float64) * inputs[1] + inputs[2]
            return np.fmin(np.fmax(exact, 0), 1).astype(np.float32)

        if code.startswith("shfl.sync.idx.b32"):  # we shuffle only a number that every thread has
            return inputs[0]

        load = re.search(r"ld\.global\.nc\.u(\d+)", code)
        if load:
            dtype = np.dtype(f"uint{load[1]}")
            addresses = inputs[0] + dtype.itemsize * inputs[1].astype(np.int64)
            return self._load(addresses, dtype).astype(np.int32)

        raise NotImplementedError(f"The emulator does not know the instruction {code!r}.")

    def _load(self, addresses: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
        self._check_addresses(addresses)
        lowest = int(addresses.min())
        size = int(np.ptp(addresses)) + dtype.itemsize
        memory = np.frombuffer((ctypes.c_char * size).from_address(lowest), dtype)
        return memory[(addresses - lowest) // dtype.itemsize]

    def _check_pointers(self, pointers: Any, mask: Any) -> None:
        is_used = mask.data.astype(bool)  # the mask may come as integers
        self._check_addresses(pointers.data[is_used])

    def _check_addresses(self, addresses: NDArray[Any]) -> None:
        """Raises unless all of the addresses lie in one and the same buffer."""
        if addresses.size == 0:
            return
        lowest = int(addresses.min())
        highest = int(addresses.max())
        if not any(start <= lowest and highest < end for start, end in self._address_ranges):
            raise IndexError("The Triton program reached outside its arrays.")


def _check_integer_can_hold(floats: NDArray[Any], integer_type: Any) -> None:
    """Raises if a float is NaN or beyond the integer's range, where its cast is undefined."""
    bits = integer_type.primitive_bitwidth
    if integer_type.is_int_signed():
        end = 2.0 ** (bits - 1)
        lowest = -end
    else:
        end = 2.0**bits
        lowest = 0.0

    truncated = np.trunc(floats.astype(np.float64))
    if not np.all((truncated >= lowest) & (truncated < end)):
        raise ArithmeticError("The Triton program made a cast that LLVM leaves undefined.")


def _as_float32(handle: Any) -> NDArray[np.float32]:
    """Returns a handle's numbers in float32. The interpreter holds bfloat16 as raw bits."""
    data = handle.data.view(jnp.bfloat16) if handle.dtype.scalar.is_bf16() else handle.data
    return np.asarray(data, np.float32)
