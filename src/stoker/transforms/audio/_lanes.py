"""Sixteen floats as one value inside kernels, which LLVM maps onto the vector registers of any processor.

Left to vectorize loops over so few floats by itself, it makes `Fbank` twice and `Mfcc` three times as slow. Arrays
are flat float32, and their row `i` is the `LANES` floats from `i * LANES` on. Like indexing, these functions
check their bounds only under `NUMBA_BOUNDSCHECK`.
"""

import operator
from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from stoker.core.arrays import Array
from stoker.transforms.audio.tables import LANES

Lanes = Any  # It has +, - and *, also with a number on the right.

_WORD, _VECTOR = ir.IntType(64), ir.VectorType(ir.FloatType(), LANES)
_ORDER = ir.VectorType(ir.IntType(32), LANES)
_FLOATS = types.float32[::1]


class _LanesType(types.Type):  # type: ignore[misc]
    pass


_LANES = _LanesType("Lanes")
register_model(_LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _pointer(context: Any, builder: Any, floats: Any, row: Any) -> Any:
    array = context.make_array(_FLOATS)(context, builder, floats)
    if context.enable_boundscheck:
        cgutils.do_boundscheck(context, builder, row, builder.sdiv(array.nitems, _WORD(LANES)))
    return builder.gep(builder.bitcast(array.data, _VECTOR.as_pointer()), [row])


def _load(typing: Any, floats: Any, row: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_pointer(context, builder, *arguments), align=4)

    return _LANES(_FLOATS, types.int64), generate


def _store(typing: Any, floats: Any, row: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _pointer(context, builder, *arguments[:2]), align=4)

    return types.none(_FLOATS, types.int64, _LANES), generate


def _repeated(typing: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if value == _LANES:
            return arguments[0]
        one = builder.insert_element(_VECTOR(None), arguments[0], _WORD(0))
        return builder.shuffle_vector(one, one, _ORDER(None))

    return _LANES(_LANES if value == _LANES else types.float32), generate


def _transpose(typing: Any, source: Any, first: Any, step: Any, out: Any, row: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        source, first, step, out, row = arguments
        places = [builder.add(first, builder.mul(step, _WORD(i))) for i in range(LANES)]
        rows = [builder.load(_pointer(context, builder, source, place), align=4) for place in places]
        half = LANES // 2
        zips = [_ORDER([start + i // 2 + i % 2 * LANES for i in range(LANES)]) for start in (0, half)]
        for _ in range(half.bit_length()):
            rows = [builder.shuffle_vector(rows[i], rows[i + half], way) for i in range(half) for way in zips]
        for i, values in enumerate(rows):
            builder.store(values, _pointer(context, builder, out, builder.add(row, _WORD(i))), align=4)

    return types.none(_FLOATS, types.int64, types.int64, _FLOATS, types.int64), generate


def _binary(build: Callable[[Any, Any, Any], Any]) -> Any:
    """Return the function of two `Lanes` whose code `build(builder, left, right)` makes."""

    def function(typing: Any, left: Any, right: Any) -> Any:
        return _LANES(_LANES, _LANES), lambda context, builder, signature, pair: build(builder, *pair)

    return intrinsic(function)


def _define(operation: Any, instruction: str) -> None:
    function = _binary(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"]))
    overload(operation)(lambda a, b: (lambda a, b: function(a, repeated(b))) if a == _LANES else None)


load = cast(Callable[[Array, int], Lanes], intrinsic(_load))
"""`load(floats, row)`"""
store = cast(Callable[[Array, int, Lanes], None], intrinsic(_store))
"""`store(floats, row, lanes)`"""
repeated = cast(Callable[[float], Lanes], intrinsic(_repeated))
"""`repeated(number)` has it in every lane."""
transpose = cast(Callable[[Array, int, int, Array, int], None], intrinsic(_transpose))
"""`transpose(source, first, step, out, row)` makes rows `first`, `first + step`, ... the lanes of `LANES` rows."""
at_least = _binary(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), b, a))
"""`at_least(lanes, floor)` keeps a NaN."""

_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
