"""The CPU's arithmetic for summing pushes and applying an update rule.

No multiply and add are fused and nothing is reordered in a sum or an update, so a backup on another
kind of processor computes the same bits as its primary.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial, partialmethod
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pscluster.common.jit import jit
from pscluster.common.model.tensors import Floats
from pscluster.common.optim.rules import RULES, Rule, spell

_LANES = 8
_VECTOR = ir.VectorType(ir.FloatType(), _LANES)
_LARGEST = np.finfo(np.float32).max
_SMALLEST = float(np.finfo(np.float32).tiny)

_OUT = types.Array(types.float32, 1, "C")
_IN = types.Array(types.float32, 1, "C", readonly=True)
_ROWS = types.Array(types.float32, 2, "C")
_F = types.float32


@jit(types.boolean(_OUT, _IN, _F))
def _scale(out: Floats, a: Floats, scale: float) -> bool:
    finite = True
    for i in range(len(out)):
        value = a[i] * scale
        out[i] = value
        finite &= abs(value) <= _LARGEST
    return finite


@jit(types.boolean(_OUT, _IN, _F, _IN, _F))
def _pair(out: Floats, a: Floats, scale_a: float, b: Floats, scale_b: float) -> bool:
    finite = True
    for i in range(len(out)):
        value = a[i] * scale_a + b[i] * scale_b
        out[i] = value
        finite &= abs(value) <= _LARGEST
    return finite


@jit(types.boolean(_OUT, _IN, _F))
def _add(out: Floats, a: Floats, scale: float) -> bool:
    finite = True
    for i in range(len(out)):
        value = out[i] + a[i] * scale
        out[i] = value
        finite &= abs(value) <= _LARGEST
    return finite


def combine(out: Floats, parts: Sequence[Floats], scales: Sequence[float]) -> bool:
    """Writes the sum of the scaled parts, taken in order. Returns whether all of it is finite."""
    if len(parts) == 1:
        return bool(_scale(out, parts[0], scales[0]))
    finite = _pair(out, parts[0], scales[0], parts[1], scales[1])
    for part, scale in zip(parts[2:], scales[2:], strict=True):
        finite = _add(out, part, scale)
    return bool(finite)


@jit(types.float64(_IN), fastmath={"reassoc"})
def squares(values: Floats) -> float:
    """Returns the sum of squares in float64, which is finite exactly if every value is."""
    total = 0.0
    for i in range(len(values)):
        total += np.float64(values[i]) * np.float64(values[i])
    return total


class _Lanes:
    """A rule's symbol that emits vector instructions."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    def _binary(self, instruction: str, other: "_Lanes") -> "_Lanes":
        return _Lanes(self.builder, getattr(self.builder, instruction)(self.value, other.value))

    def _call(self, name: str) -> "_Lanes":
        kind = ir.FunctionType(_VECTOR, [_VECTOR])
        function = cgutils.get_or_insert_function(self.builder.module, kind, f"llvm.{name}.v{_LANES}f32")
        return _Lanes(self.builder, self.builder.call(function, [self.value]))

    def _choose(self, test: str, other: "_Lanes") -> "_Lanes":
        own = self.builder.fcmp_ordered(test, self.value, other.value)
        return _Lanes(self.builder, self.builder.select(own, self.value, other.value))

    __add__, __sub__ = partialmethod(_binary, "fadd"), partialmethod(_binary, "fsub")
    __mul__, __truediv__ = partialmethod(_binary, "fmul"), partialmethod(_binary, "fdiv")
    sqrt, __abs__ = partialmethod(_call, "sqrt"), partialmethod(_call, "fabs")
    maximum, minimum = partialmethod(_choose, ">"), partialmethod(_choose, "<")

    def sign(self) -> "_Lanes":
        builder, zero = self.builder, ir.Constant(_VECTOR, None)
        above, below = (
            builder.uitofp(builder.fcmp_ordered(test, self.value, zero), _VECTOR) for test in "><"
        )
        return _Lanes(builder, builder.fsub(above, below))

    def flushed(self) -> "_Lanes":
        """Returns zero in place of a subnormal. Those are slow, and a dead unit's momentum would stay one."""
        tiny = self.builder.fcmp_ordered("<", abs(self).value, ir.Constant(_VECTOR, [_SMALLEST] * _LANES))
        return _Lanes(self.builder, self.builder.select(tiny, ir.Constant(_VECTOR, None), self.value))


def _emit_loop(rule: Rule, streaming: bool, context: Any, builder: Any, signature: Any, args: Any) -> None:
    w, g, state, new_w, new_state, coefficients = (
        context.make_array(kind)(context, builder, value)
        for kind, value in zip(signature.args[2:8], args[2:8], strict=True)
    )

    def rows(array: Any) -> list[Any]:
        length = builder.extract_value(array.shape, 1)
        return [
            builder.gep(array.data, [builder.mul(length, length.type(i))]) for i in range(len(rule.state))
        ]

    def broadcast(index: int) -> _Lanes:
        scalar = builder.load(builder.gep(coefficients.data, [ir.IntType(32)(index)]))
        first = builder.insert_element(ir.Constant(_VECTOR, None), scalar, ir.IntType(32)(0))
        zeros = ir.Constant(ir.VectorType(ir.IntType(32), _LANES), None)
        return _Lanes(builder, builder.shuffle_vector(first, first, zeros))

    def at(base: Any, index: Any) -> Any:
        return builder.bitcast(builder.gep(base, [index]), _VECTOR.as_pointer())

    inputs, outputs = [w.data, g.data, *rows(state)], [new_w.data, *rows(new_state)]
    constants = [broadcast(i) for i in range(rule.coefficient_count)]
    start, stop = args[8:]
    with cgutils.for_range_slice(builder, start, stop, start.type(_LANES)) as (index, _):
        loaded = [_Lanes(builder, builder.load(at(base, index), align=4)) for base in inputs]
        weight, *rest = rule.step(*loaded, *constants)
        for base, result in zip(outputs, [weight, *(value.flushed() for value in rest)], strict=True):
            store = builder.store(result.value, at(base, index), align=4 * _LANES)
            if streaming:
                store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))
    if streaming:
        builder.fence("seq_cst")


@intrinsic(prefer_literal=True)
def _run_rule(
    typing: Any, key: Any, streaming: Any, w: Any, g: Any, s: Any, w2: Any, s2: Any, c: Any, a: Any, b: Any
) -> Any:
    rule = RULES[key.literal_value.partition(":")[0]]
    emit = partial(_emit_loop, rule, streaming.literal_value)
    return types.void(key, streaming, w, g, s, w2, s2, c, a, b), emit


@cache
def update_kernel(name: str, streaming: bool) -> Callable[..., None]:
    """Compiles the update `(w, g, state, new_w, new_state, coefficients, start, stop)` of a rule.

    It may write in place. `start` and `stop` are multiples of 16, and what it writes starts on a cache
    line. `streaming` writes past the caches, which saves reading the old version of a large shard.
    """
    key = f"{name}:{spell(RULES[name])}"  # Numba's cache is keyed by the closure, so by the formula too.

    def update(w: Floats, g: Floats, s: Floats, w2: Floats, s2: Floats, c: Floats, a: int, b: int) -> None:
        _run_rule(key, streaming, w, g, s, w2, s2, c, a, b)

    # Numba names cache files and symbols after the function, and processes compile different rules at once.
    update.__name__ = update.__qualname__ = f"update_{name}_{streaming:d}"
    signature = types.void(_IN, _IN, _ROWS, _OUT, _ROWS, _IN, types.intp, types.intp)
    return jit(signature)(update)
