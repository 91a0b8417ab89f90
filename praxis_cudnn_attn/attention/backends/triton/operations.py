"""Triton source: elementwise operations that Triton lacks, or defines otherwise than JAX.

The source that `translate` writes calls many of these by name, from inside strings.
"""

import triton
import triton.language as tl

from praxis_cudnn_attn.attention.backends.triton import spec as constants

LOG2_E = tl.constexpr(constants.LOG2_E)

# The PTX that loads `table[index]`, for entries of 1, 2 and 4 bytes.
_LOAD = "{{ .reg .u64 at; mad.wide.s32 at, $2, {}, $1; ld.global.nc.u{} $0, [at]; }}"
_LOADS = tl.constexpr(tuple(_LOAD.format(size, 8 * size) for size in (1, 2, 4)))


@triton.jit
def tanh(x: tl.tensor, roughly: tl.constexpr) -> tl.tensor:
    """Returns the tanh of a float32.

    If `roughly`, it takes one instruction and is good to 11 bits, where bfloat16 has 8.
    """
    if roughly:
        result = tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [x], dtype=tl.float32, is_pure=True, pack=1
        )
    else:
        decay = tl.exp2(tl.abs(x) * (-2 * LOG2_E))
        magnitude = (1 - decay) / (1 + decay)
        # Near 0 that difference cancels, and the series is exact to float32.
        square = x * x
        series = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
        is_near_zero = square < 0.0225
        result = tl.where(is_near_zero, series, tl.where(x < 0, -magnitude, magnitude))
    return result


@triton.jit
def rounded_for_tf32(x: tl.tensor) -> tl.tensor:
    """Prepares a float32 so that the tensor cores round it to TF32, and do not truncate it.

    They cut off the last 13 bits. Adding half a unit beforehand makes that a rounding.
    """
    bits = tl.minimum(x.to(tl.int32, bitcast=True), 0x7FC00000)  # so that a NaN stays a NaN
    return (bits + 0x1000).to(tl.float32, bitcast=True)


@triton.jit
def from_fp8(bits: tl.tensor, fp8_format: tl.constexpr) -> tl.tensor:
    """Converts the bytes of FP8 numbers to float16, which holds every value of either format."""
    if fp8_format == "e4m3":
        wide = bits.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    elif fp8_format == "e5m2":  # it is the high byte of a float16
        wide = (bits.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    else:  # e4m3, on a chip with no instruction for it
        magnitude = (bits & 0x7F).to(tl.uint16)
        sign_bit = (bits & 0x80).to(tl.uint16)
        magnitude = tl.where(magnitude == 0x7F, 0xFF, magnitude).to(tl.uint16)  # NaN
        # The bias of its exponent is 8 less than float16's, which the factor makes up for.
        wide = ((magnitude << 7) | (sign_bit << 8)).to(tl.float16, bitcast=True) * 256
    return wide


@triton.jit
def larger(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Returns the maximum, which is NaN if either number is, as in JAX."""
    return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def smaller(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Returns the minimum, which is NaN if either number is, as in JAX."""
    return tl.minimum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def sign(x: tl.tensor) -> tl.tensor:
    """Returns 1 or -1 by the sign of `x`. A zero or a NaN is returned as it is."""
    is_positive = x > 0
    is_negative = x < 0
    # The dtype may be unsigned, so -1 is not written as a literal.
    minus_one_if_negative = is_positive.to(x.dtype) - is_negative.to(x.dtype)
    return tl.where(is_positive, 1, tl.where(is_negative, minus_one_if_negative, x)).to(x.dtype)


@triton.jit
def quotient(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Divides integers as XLA does, where x / 0 has all bits set."""
    return tl.where(y == 0, inverted(x ^ x), x // _safe_divisor(x, y))


@triton.jit
def remainder(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Returns the remainder of integers as XLA does, where x % 0 is x."""
    return tl.where(y == 0, x, x % _safe_divisor(x, y))


@triton.jit
def _safe_divisor(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Returns `y`, but 1 where LLVM leaves x / y undefined: for a divisor of 0, or an overflow."""
    is_undefined = y == 0
    if x.dtype.is_int_signed():
        lowest: tl.constexpr = -(1 << (x.dtype.primitive_bitwidth - 1))
        is_undefined |= (y == -1) & (x == lowest)
    return tl.where(is_undefined, 1, y).to(y.dtype)


@triton.jit
def as_integer(x: tl.tensor, lowest: tl.tensor, highest: tl.tensor) -> tl.tensor:
    """Converts a float to the integer type whose limits are `lowest` and `highest`.

    As in XLA, a float beyond a limit becomes that limit, and NaN becomes 0.
    """
    is_low = x <= lowest.to(x.dtype)
    is_high = x >= highest.to(x.dtype)
    converted = tl.where(is_low | is_high | (x != x), 0, x).to(lowest.dtype)
    return tl.where(is_low, lowest, tl.where(is_high, highest, converted))


@triton.jit
def inverted(x: tl.tensor) -> tl.tensor:
    """Returns `~x`, which Triton's interpreter cannot work out for unsigned integers."""
    needs_subtraction: tl.constexpr = x.dtype.is_int_unsigned() and not x.dtype.is_bool()
    return (x ^ x) - x - 1 if needs_subtraction else ~x


@triton.jit
def shifted_left(x: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Shifts left as XLA does: a count that is out of range gives 0, and is not undefined."""
    is_in_range = (count >= 0) & (count < x.dtype.primitive_bitwidth)
    return tl.where(is_in_range, x << count, 0).to(x.dtype)


@triton.jit
def shifted_right(x: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Shifts right, and fills with copies of the highest bit, in an unsigned integer too."""
    largest_count: tl.constexpr = x.dtype.primitive_bitwidth - 1
    signed_type: tl.constexpr = tl.core.get_int_dtype(largest_count + 1, True)
    count = tl.where((count >= 0) & (count < largest_count), count, largest_count).to(signed_type)
    return (x.to(signed_type) >> count).to(x.dtype)


@triton.jit
def shifted_right_with_zeros(x: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Shifts right, and fills with zeros, in a signed integer too."""
    bits: tl.constexpr = x.dtype.primitive_bitwidth
    all_ones = inverted(x ^ x)
    kept_bits = inverted(shifted_left(all_ones, bits - count))
    is_in_range = (count >= 0) & (count < bits)
    return tl.where(is_in_range, shifted_right(x, count) & kept_bits, 0).to(x.dtype)


@triton.jit
def load_each(table: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Loads `table[index]`, with each thread loading its own entries.

    The entries must exist, and must never change. `tl.load` would lay the tile out for neighbouring
    addresses, which a table's lookups do not have, and then move it back through shared memory.
    """
    dtype: tl.constexpr = table.dtype.element_ty
    bits: tl.constexpr = dtype.primitive_bitwidth
    ptx: tl.constexpr = _LOADS[bits // 16]
    words = tl.inline_asm_elementwise(
        ptx, "=r,l,r", [table.to(tl.int64), index], dtype=tl.int32, is_pure=True, pack=1
    )
    return words.to(tl.core.get_int_dtype(bits, True)).to(dtype, bitcast=True)


@triton.jit
def warp_uniform(number: tl.tensor) -> tl.tensor:
    """Returns the same int32, read from the warp's first thread.

    The assembler then knows that all threads have it. A loop that it bounds keeps its addresses in
    the registers that a warp shares, which saves two or three instructions for each logit.
    """
    ptx: tl.constexpr = "shfl.sync.idx.b32 $0, $1, 0, 31, -1;"
    return tl.inline_asm_elementwise(ptx, "=r,r", [number], dtype=tl.int32, is_pure=True, pack=1)
