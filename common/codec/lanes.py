"""Sixteen float32 as one value in Numba, which does not vectorise the packing of bits by itself.

Nothing is fused or reordered, so every kind of processor gives the same bits. Nothing checks bounds.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from pscluster.common.model.plan import LINE

_BITS = ir.IntType(LINE)
_FLOATS = ir.VectorType(ir.FloatType(), LINE)


def _integers(width: int) -> Any:
    return ir.VectorType(ir.IntType(width), LINE)


def _each(value: int) -> Any:
    return ir.Constant(_integers(32), [value] * LINE)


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
