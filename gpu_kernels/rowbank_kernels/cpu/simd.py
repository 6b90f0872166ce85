"""Explicit vectors of 16 floats for Numba.

With these, one compiled loop serves every row width at full speed, and sums have the same order
whatever the compiler would have chosen. LLVM maps a vector onto the processor's registers.
Loads and stores take the number of values left, `n`, and mask the elements beyond it, which
load as zero. They honour NUMBA_BOUNDSCHECK.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from .fp16 import from_fp16, to_fp16
from .uniform import uniform_values

LANES = 16

_I8, _I16, _I32, _I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_SHORTS = ir.VectorType(_I16, LANES)
_INTS = ir.VectorType(_I32, LANES)
_BYTES = _I8.as_pointer()


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("rowbank.Vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS)


_VECTOR = _VectorType()
_INDEX = types.int64


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def _repeat(builder: Any, value: Any) -> Any:
    one = builder.insert_element(ir.VectorType(value.type, LANES)(None), value, _I32(0))
    return builder.shuffle_vector(one, one, _INTS(None))


def _pointer(context: Any, builder: Any, kind: Any, array: Any, at: Any, n: Any, size: int) -> Any:
    """The address of the `at`th value of `size` bytes, whatever the array's own type."""
    array = context.make_array(kind)(context, builder, array)
    if config.BOUNDSCHECK:
        limit = builder.udiv(builder.mul(array.nitems, array.itemsize), _I64(size))
        used = builder.select(builder.icmp_signed("<", n, _I64(LANES)), n, _I64(LANES))
        for index in (at, builder.add(at, builder.sub(used, _I64(1)))):
            cgutils.do_boundscheck(context, builder, index, limit)
    return builder.gep(builder.bitcast(array.data, _BYTES), [builder.mul(at, _I64(size))])


def _mask(builder: Any, n: Any) -> Any:
    left = _repeat(builder, builder.trunc(n, _I32))
    return builder.icmp_signed("<", _INTS(list(range(LANES))), left)


def _loader(stored: Any, suffix: str, size: int, convert: Callable[[Any, Any], Any]) -> Any:
    @intrinsic
    def load(typing: Any, array: Any, at: Any, n: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            pointer = _pointer(context, builder, signature.args[0], *args, size)  # type: ignore[call-arg]
            pointer = builder.bitcast(pointer, stored.as_pointer())
            result = cgutils.alloca_once(builder, stored)
            with builder.if_else(builder.icmp_signed(">=", args[2], _I64(LANES))) as (whole, part):
                with whole:
                    builder.store(builder.load(pointer, align=1), result)
                with part:
                    rest = (pointer, _I32(1), _mask(builder, args[2]), stored(None))
                    name = f"llvm.masked.load.{suffix}.p0"
                    builder.store(_call(builder, name, stored, *rest), result)
            return convert(builder, builder.load(result))

        return _VECTOR(array, _INDEX, _INDEX), build

    return load


def _storer(stored: Any, suffix: str, size: int, convert: Callable[[Any, Any], Any]) -> Any:
    @intrinsic
    def store(typing: Any, array: Any, at: Any, n: Any, value: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
            pointer = _pointer(context, builder, signature.args[0], *args[:3], size)  # type: ignore[call-arg]
            pointer = builder.bitcast(pointer, stored.as_pointer())
            value = convert(builder, args[3])
            with builder.if_else(builder.icmp_signed(">=", args[2], _I64(LANES))) as (whole, part):
                with whole:
                    builder.store(value, pointer, align=1)
                with part:
                    rest = (value, pointer, _I32(1), _mask(builder, args[2]))
                    _call(builder, f"llvm.masked.store.{suffix}.p0", ir.VoidType(), *rest)

        return types.void(array, _INDEX, _INDEX, _VECTOR), build

    return store


def _from_bf16(builder: Any, shorts: Any) -> Any:
    return builder.bitcast(builder.shl(builder.zext(shorts, _INTS), _INTS([16] * LANES)), _FLOATS)


def _to_bf16(builder: Any, floats: Any) -> Any:
    """Round to nearest, ties to even; a NaN stays one."""
    bits, sixteen = builder.bitcast(floats, _INTS), _INTS([16] * LANES)
    odd = builder.and_(builder.lshr(bits, sixteen), _INTS([1] * LANES))
    rounded = builder.lshr(builder.add(builder.add(bits, _INTS([0x7FFF] * LANES)), odd), sixteen)
    is_nan = builder.fcmp_unordered("uno", floats, floats)
    return builder.trunc(builder.select(is_nan, _INTS([0x7FC0] * LANES), rounded), _SHORTS)


load = _loader(_FLOATS, "v16f32", 4, lambda b, v: v)
store = _storer(_FLOATS, "v16f32", 4, lambda b, v: v)
# These four count `at` in 16-bit values.
load_fp16 = _loader(_SHORTS, "v16i16", 2, from_fp16)
store_fp16 = _storer(_SHORTS, "v16i16", 2, to_fp16)
load_bf16 = _loader(_SHORTS, "v16i16", 2, _from_bf16)
store_bf16 = _storer(_SHORTS, "v16i16", 2, _to_bf16)


def _elementwise(build: Callable[..., Any], result: Any = _VECTOR) -> Any:
    """An intrinsic of up to four vectors; a number stands for a vector full of it."""

    def typed(*kinds: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            vectors = [
                arg
                if kind == _VECTOR
                else _repeat(builder, context.cast(builder, arg, kind, types.float32))
                for arg, kind in zip(args, signature.args)
            ]
            return build(builder, *vectors)

        return result(*kinds), lower

    by_arity: dict[int, Any] = {
        1: lambda typing, a: typed(a),
        2: lambda typing, a, b: typed(a, b),
        4: lambda typing, a, b, c, d: typed(a, b, c, d),
    }
    return intrinsic(by_arity[build.__code__.co_argcount - 1])


def _total(builder: Any, vector: Any) -> Any:
    for half in (8, 4, 2, 1):
        upper = _INTS([(at + half) % LANES for at in range(LANES)])
        vector = builder.fadd(vector, builder.shuffle_vector(vector, vector, upper))
    return builder.extract_element(vector, _I32(0))


splat = _elementwise(lambda b, x: x)
total = _elementwise(_total, types.float32)
sqrt = _elementwise(lambda b, x: _call(b, "llvm.sqrt.v16f32", _FLOATS, x))
magnitude = _elementwise(lambda b, x: _call(b, "llvm.fabs.v16f32", _FLOATS, x))
copysign = _elementwise(lambda b, x, y: _call(b, "llvm.copysign.v16f32", _FLOATS, x, y))
# where_above(x, y, a, b) is `a` wherever x > y, and `b` elsewhere (so where x is NaN).
where_above = _elementwise(lambda b, x, y, yes, no: b.select(b.fcmp_ordered(">", x, y), yes, no))


def _overload(symbol: Any, operation: Any) -> None:
    def choose(a: Any, b: Any) -> Any:
        def apply(a: Any, b: Any) -> Any:
            return operation(a, b)

        return apply if _VECTOR in (a, b) else None

    overload(symbol, jit_options={"forceinline": True, "_nrt": False}, strict=False)(choose)


_overload(operator.add, _elementwise(lambda b, x, y: b.fadd(x, y, flags=["contract"])))
_overload(operator.sub, _elementwise(lambda b, x, y: b.fsub(x, y, flags=["contract"])))
_overload(operator.mul, _elementwise(lambda b, x, y: b.fmul(x, y, flags=["contract"])))
_overload(operator.truediv, _elementwise(lambda b, x, y: b.fdiv(x, y)))


@intrinsic
def uniform(typing: Any, low: Any, high: Any, first: Any, a: Any, b: Any) -> Any:
    """A row's initial values between `a` and `b`, from the two halves of its key."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return uniform_values(builder, *(_repeat(builder, arg) for arg in args))

    return _VECTOR(*[types.uint32] * 3, types.float64, types.float64), build


@intrinsic
def prefetch(typing: Any, array: Any, at: Any) -> Any:
    """Start fetching the cache line of `array[at]`. Harmless out of bounds."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, args[0]).data
        pointer = builder.bitcast(builder.gep(data, [args[1]]), _BYTES)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _I32(0), _I32(3), _I32(1))

    return types.void(array, _INDEX), build
