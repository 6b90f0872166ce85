"""LLVM code that converts vectors between FP32 and the bit patterns of FP16.

Where the processor has no instruction for this, LLVM calls helper functions that llvmlite lacks,
and the process aborts. There the conversions are built from ordinary arithmetic. Both ways give
the same bits for every value, NaNs included.
"""

from typing import Any

from llvmlite import ir

from .jit import target

_I16, _I32, _FLOAT = ir.IntType(16), ir.IntType(32), ir.FloatType()
_REBIAS = (127 - 15) << 23  # The difference of the two exponent biases, in FP32's exponent field.
_EXTRA_BITS = 13  # FP32 has this many more bits of mantissa.


def has_instructions() -> bool:
    """Whether the processor that Numba compiles for is known to convert FP16 itself."""
    triple, _, listed = target()
    features = listed.split(",")
    return triple.startswith(("aarch64", "arm64")) or (
        "+f16c" in features and "-avx" not in features
    )


def _like(vector: Any, element: Any) -> Any:
    return ir.VectorType(element, vector.type.count)


def _full(vector: Any, value: float) -> Any:
    return vector.type([value] * vector.type.count)


def from_fp16(builder: Any, shorts: Any) -> Any:
    b, floats = builder, _like(shorts, _FLOAT)
    if has_instructions():
        return b.fpext(b.bitcast(shorts, _like(shorts, ir.HalfType())), floats)
    bits = b.zext(shorts, _like(shorts, _I32))

    def n(value: int) -> Any:
        return _full(bits, value)

    size = b.and_(bits, n(0x7FFF))
    shifted = b.shl(size, n(_EXTRA_BITS))
    units = b.sitofp(size, floats)  # A subnormal value is a whole number of 2**-24.
    subnormal = b.bitcast(b.fmul(units, _full(units, 2.0**-24)), bits.type)
    result = b.select(b.icmp_signed("<", size, n(0x400)), subnormal, b.add(shifted, n(_REBIAS)))
    result = b.select(b.icmp_signed("==", size, n(0x7C00)), n(0x7F800000), result)
    result = b.select(b.icmp_signed(">", size, n(0x7C00)), b.or_(shifted, n(0x7FC00000)), result)
    return b.bitcast(b.or_(result, b.shl(b.and_(bits, n(0x8000)), n(16))), floats)


def to_fp16(builder: Any, floats: Any) -> Any:
    """Round to nearest, ties to even."""
    b, shorts = builder, _like(floats, _I16)
    if has_instructions():
        return b.bitcast(b.fptrunc(floats, _like(floats, ir.HalfType())), shorts)
    bits = b.bitcast(floats, _like(floats, _I32))

    def n(value: int) -> Any:
        return _full(bits, value)

    size = b.and_(bits, n(0x7FFFFFFF))
    kept = b.lshr(size, n(_EXTRA_BITS))
    # Just under half a unit is added, or exactly half where the last kept bit is odd.
    normal = b.lshr(b.add(b.add(size, n(0xFFF - _REBIAS)), b.and_(kept, n(1))), n(_EXTRA_BITS))
    # Next to 0.5 an FP32 value's last bit is 2**-24, so this sum rounds as a subnormal FP16 does.
    offset = b.fadd(b.bitcast(size, floats.type), _full(floats, 0.5))
    subnormal = b.sub(b.bitcast(offset, bits.type), n(0x3F000000))
    nan = b.or_(b.and_(kept, n(0x3FF)), n(0x7E00))
    result = b.select(b.icmp_signed("<", size, n(0x38800000)), subnormal, normal)  # Below 2**-14.
    result = b.select(b.icmp_signed(">=", size, n(0x47800000)), n(0x7C00), result)  # From 2**16.
    result = b.select(b.icmp_signed(">", size, n(0x7F800000)), nan, result)
    return b.trunc(b.or_(result, b.and_(b.lshr(bits, n(16)), n(0x8000))), shorts)
