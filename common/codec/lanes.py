"""Sixteen float32 as one value in Numba, which does not vectorise the packing of bits by itself.

Nothing is fused or reordered, so every kind of processor gives the same bits. Nothing checks bounds.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from pscluster.common.model.plan import LINE

_BITS = ir.IntType(LINE)
_HALF, _WORD, _LONG = ir.IntType(16), ir.IntType(32), ir.IntType(64)
_TWO_LONGS = ir.VectorType(_LONG, 2)
_FLOATS = ir.VectorType(ir.FloatType(), LINE)
NEGLIGIBLE = 1e-30
"""Smaller values are sent as 0, or a dead unit's residual would decay into subnormals, which are slow."""


def _integers(width: int) -> Any:
    return ir.VectorType(ir.IntType(width), LINE)


def _each(value: int, width: int = 32) -> Any:
    return ir.Constant(_integers(width), [value] * LINE)


class _Sixteen(types.Type):
    def __init__(self) -> None:
        super().__init__("pscluster.lanes")


@register_model(_Sixteen)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS)


_V, _MASK, _INDEX = _Sixteen(), types.uint16, types.intp
_ARRAY = object()
"""Marks a parameter that takes a float32 array, or a bare pointer."""

inlined = njit(nogil=True, error_model="numpy", forceinline=True, _nrt=False)
"""Compiles a part of a kernel. It keeps no reference counts, which would cost as much as the arithmetic."""


@inlined
def groups(count: int) -> int:
    """Returns how many groups of sixteen hold so many values."""
    return (count + LINE - 1) // LINE


@intrinsic
def call(typing: Any, address: Any, arguments: Any) -> Any:
    """Calls the C function at `address`, which returns nothing, with a tuple of exactly its types."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        given = cgutils.unpack_tuple(builder, values[1])
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in given])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), given)
        return context.get_dummy_value()

    return types.void(address, arguments), generate


def _operation(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes an intrinsic of `emit(builder, *values)`, which gets an array as the pointer to its data."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            plain = [
                context.make_array(kind)(context, builder, value).data
                if isinstance(kind, types.Array)
                else value
                for kind, value in zip(signature.args, values, strict=True)
            ]
            made = emit(builder, *plain)
            return context.get_dummy_value() if result is types.void else made

        def typed(*given: Any) -> Any:
            kinds = (g if p is _ARRAY else p for p, g in zip(parameters, given, strict=True))
            return result(*kinds), generate

        by_count = (
            lambda typing, a: typed(a),
            lambda typing, a, b: typed(a, b),
            lambda typing, a, b, c: typed(a, b, c),
            lambda typing, a, b, c, d: typed(a, b, c, d),
        )
        return intrinsic(by_count[len(parameters) - 1])

    return decorate


def _at(builder: Any, kind: Any, data: Any, word: Any, group: Any) -> Any:
    """Returns a pointer to the `group`th item of type `kind`, counted from a word of a float32 array."""
    return builder.gep(builder.bitcast(builder.gep(data, [word]), kind.as_pointer()), [group])


@_operation(types.CPointer(types.float32), _ARRAY, _INDEX)
def pointer(builder: Any, data: Any, word: Any) -> Any:
    return builder.gep(data, [word])


@_operation(_V, _ARRAY, _INDEX, _INDEX)
def load(builder: Any, *place: Any) -> Any:
    return builder.load(_at(builder, _FLOATS, *place), align=4)


@_operation(types.void, _V, _ARRAY, _INDEX, _INDEX)
def store(builder: Any, values: Any, *place: Any) -> None:
    builder.store(values, _at(builder, _FLOATS, *place), align=4)


@_operation(_V, _ARRAY, _INDEX, _INDEX)
def load_bytes(builder: Any, *place: Any) -> Any:
    return builder.uitofp(builder.load(_at(builder, _integers(8), *place), align=4), _FLOATS)


@_operation(types.void, _V, _ARRAY, _INDEX, _INDEX)
def store_bytes(builder: Any, values: Any, *place: Any) -> None:
    builder.store(builder.fptoui(values, _integers(8)), _at(builder, _integers(8), *place), align=4)


@_operation(_V, _ARRAY, _INDEX, _INDEX)
def load_halves(builder: Any, *place: Any) -> Any:
    halves = builder.load(_at(builder, _integers(16), *place), align=4)
    return builder.bitcast(builder.shl(builder.zext(halves, _integers(32)), _each(16)), _FLOATS)


@_operation(types.void, _V, _ARRAY, _INDEX, _INDEX)
def store_halves(builder: Any, values: Any, *place: Any) -> None:
    bits = builder.bitcast(values, _integers(32))
    odd = builder.and_(builder.lshr(bits, _each(16)), _each(1))
    rounded = builder.lshr(builder.add(builder.add(bits, _each(0x7FFF)), odd), _each(16))
    # Rounding would carry some NaNs over into a zero.
    halves = builder.select(builder.fcmp_unordered("uno", values, values), _each(0x7FC0), rounded)
    builder.store(builder.trunc(halves, _integers(16)), _at(builder, _integers(16), *place), align=4)


def _rounded_bytes(builder: Any, values: Any) -> Any:
    """Rounds to the nearest even. Adding 1.5 * 2^23 leaves that integer in the float's lowest bits."""
    shifted = builder.fadd(values, ir.Constant(_FLOATS, [1.5 * 2**23] * LINE))
    return builder.trunc(builder.bitcast(shifted, _integers(32)), _integers(8))


@_operation(_V, _ARRAY, _INDEX, _INDEX)
def load_int8(builder: Any, *place: Any) -> Any:
    return builder.sitofp(builder.load(_at(builder, _integers(8), *place), align=4), _FLOATS)


@_operation(types.void, _V, _ARRAY, _INDEX, _INDEX)
def store_int8(builder: Any, values: Any, *place: Any) -> None:
    builder.store(_rounded_bytes(builder, values), _at(builder, _integers(8), *place), align=4)


@_operation(_V, _ARRAY, _INDEX, _INDEX)
def load_int4(builder: Any, *place: Any) -> Any:
    lower = builder.load(_at(builder, _LONG, *place), align=4)
    both = builder.insert_element(ir.Constant(_TWO_LONGS, None), lower, _WORD(0))
    both = builder.insert_element(both, builder.lshr(lower, _LONG(4)), _WORD(1))
    codes = builder.and_(builder.bitcast(both, _integers(8)), _each(15, width=8))
    return builder.sitofp(builder.sub(codes, _each(8, width=8)), _FLOATS)


@_operation(types.void, _V, _ARRAY, _INDEX, _INDEX)
def store_int4(builder: Any, values: Any, *place: Any) -> None:
    both = builder.bitcast(builder.add(_rounded_bytes(builder, values), _each(8, width=8)), _TWO_LONGS)
    lower, upper = (builder.extract_element(both, _WORD(half)) for half in range(2))
    builder.store(builder.or_(lower, builder.shl(upper, _LONG(4))), _at(builder, _LONG, *place), align=4)


@_operation(types.float32, _ARRAY, _INDEX)
def load_scale(builder: Any, data: Any, index: Any) -> Any:
    """Loads one bfloat16."""
    half = builder.load(_at(builder, _HALF, data, _LONG(0), index))
    return builder.bitcast(builder.shl(builder.zext(half, _WORD), _WORD(16)), ir.FloatType())


@_operation(types.void, types.float32, _ARRAY, _INDEX)
def store_scale(builder: Any, value: Any, data: Any, index: Any) -> None:
    """Stores a number that is neither negative nor a NaN as a bfloat16, rounded up."""
    half = builder.lshr(builder.add(builder.bitcast(value, _WORD), _WORD(0xFFFF)), _WORD(16))
    builder.store(builder.trunc(half, _HALF), _at(builder, _HALF, data, _LONG(0), index))


@_operation(_MASK, _ARRAY, _INDEX, _INDEX)
def load_mask(builder: Any, *place: Any) -> Any:
    return builder.load(_at(builder, _BITS, *place))


@_operation(types.void, _MASK, _ARRAY, _INDEX, _INDEX)
def store_mask(builder: Any, mask: Any, *place: Any) -> None:
    builder.store(mask, _at(builder, _BITS, *place))


@_operation(_V, types.float32)
def spread(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.Constant(_FLOATS, None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _each(0))


@_operation(_V, _V, _V)
def plus(builder: Any, a: Any, b: Any) -> Any:
    return builder.fadd(a, b)


@_operation(_V, _V, _V)
def minus(builder: Any, a: Any, b: Any) -> Any:
    return builder.fsub(a, b)


@_operation(_V, _V, _V)
def times(builder: Any, a: Any, b: Any) -> Any:
    return builder.fmul(a, b)


@_operation(_MASK, _V)
def not_negative(builder: Any, values: Any) -> Any:
    """A NaN counts as negative."""
    return builder.bitcast(builder.fcmp_ordered(">=", values, ir.Constant(_FLOATS, None)), _BITS)


@_operation(_V, _MASK, _V, _V)
def choose(builder: Any, mask: Any, where_set: Any, where_clear: Any) -> Any:
    return builder.select(builder.bitcast(mask, _integers(1)), where_set, where_clear)


@_operation(_MASK, _MASK)
def clear_bits(builder: Any, mask: Any) -> Any:
    return builder.ctpop(builder.not_(mask))


@_operation(types.float32, _V)
def total(builder: Any, values: Any) -> Any:
    for half in (8, 4, 2, 1):
        order = ir.Constant(_integers(32), [(lane + half) % LINE for lane in range(LINE)])
        values = builder.fadd(values, builder.shuffle_vector(values, values, order))
    return builder.extract_element(values, ir.IntType(32)(0))


def _greater(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.icmp_signed(">", a, b), a, b)


@_operation(_V, _V, _V)
def _with_magnitudes(builder: Any, so_far: Any, values: Any) -> Any:
    """Magnitudes are compared as integers, among which a NaN is the largest and so is not lost."""
    magnitudes = builder.and_(builder.bitcast(values, _integers(32)), _each(0x7FFFFFFF))
    return builder.bitcast(_greater(builder, builder.bitcast(so_far, _integers(32)), magnitudes), _FLOATS)


@_operation(types.float32, _V)
def _largest_lane(builder: Any, magnitudes: Any) -> Any:
    bits, infinity = builder.bitcast(magnitudes, _integers(32)), _WORD(0x7F800000)
    for half in (8, 4, 2, 1):
        order = ir.Constant(_integers(32), [(lane + half) % LINE for lane in range(LINE)])
        bits = _greater(builder, bits, builder.shuffle_vector(bits, bits, order))
    first = builder.extract_element(bits, _WORD(0))
    capped = builder.select(builder.icmp_signed(">", first, infinity), infinity, first)
    return builder.bitcast(capped, ir.FloatType())


@inlined
def largest(values: Any, first: int, stop: int) -> Any:
    """Returns the largest magnitude in some groups, or 0 if that is negligible. A NaN counts as infinity."""
    magnitudes = spread(0)
    for group in range(first, stop):
        magnitudes = _with_magnitudes(magnitudes, load(values, 0, group))
    found = _largest_lane(magnitudes)
    return np.float32(0) if found < np.float32(NEGLIGIBLE) else found


@inlined
def inverse(scale: Any) -> Any:
    """Returns 1 / scale in every lane, or 0 for a scale of 0."""
    return spread(np.float32(1) / scale if scale else np.float32(0))
