"""Uniform initial values as LLVM instructions on vectors. They give the bits of docs/formats.md.

Numba widens 32-bit products to 64 bits, so in Python a new row takes over twice as long.
"""

from typing import Any

from llvmlite import ir

from .hashes import GOLDEN32, MIX32_FACTORS


def _each(like: Any, value: float) -> Any:
    return like.type([value] * like.type.count)


def _mix32(builder: Any, x: Any) -> Any:
    for shift, factor in zip((16, 15), MIX32_FACTORS):
        x = builder.mul(builder.xor(x, builder.lshr(x, _each(x, shift))), _each(x, int(factor)))
    return builder.xor(x, builder.lshr(x, _each(x, 16)))


def uniform_values(builder: Any, low: Any, high: Any, first: Any, a: Any, b: Any) -> Any:
    """The values from column `first` on. Each argument is a vector that is full of one number."""
    count = low.type.count
    columns = builder.add(first, first.type(list(range(count))))
    keys = builder.add(low, builder.mul(columns, _each(low, int(GOLDEN32))))
    bits = _mix32(builder, builder.xor(_mix32(builder, keys), high))
    # Most processors convert only signed integers. Every step up to `fraction` is exact.
    signed = builder.sitofp(builder.xor(bits, _each(bits, 2**31)), a.type)
    fraction = builder.fmul(builder.fadd(signed, _each(a, 2.0**31 + 0.5)), _each(a, 2.0**-32))
    values = builder.fadd(a, builder.fmul(builder.fsub(b, a), fraction))
    return builder.fptrunc(values, ir.VectorType(ir.FloatType(), count))
