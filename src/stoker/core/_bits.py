"""Looking at many bytes of text at once, inside kernels.

LLVM turns these into the vector instructions of whatever processor it runs on. They read past the position
that they are given, so the text needs spare bytes there; like indexing, they check that only under
`NUMBA_BOUNDSCHECK`.
"""

from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from stoker.core.arrays import Bytes

WIDTH = 64  # The bytes that `matches` looks at.

_BYTE, _WORD = ir.IntType(8), ir.IntType(64)
_VECTOR = ir.VectorType(_BYTE, WIDTH)


def _load(context: Any, builder: Any, text_type: Any, text: Any, at: Any, kind: Any, size: int) -> Any:
    array = context.make_array(text_type)(context, builder, text)
    if context.enable_boundscheck:
        inside = builder.and_(
            builder.icmp_signed(">=", at, _WORD(0)),
            builder.icmp_signed("<=", at, builder.sub(array.nitems, _WORD(size))),
        )
        with cgutils.if_unlikely(builder, builder.not_(inside)):
            context.call_conv.return_user_exc(builder, IndexError, ("index is out of bounds",))
    return builder.load(builder.bitcast(builder.gep(array.data, [at]), kind.as_pointer()), align=1)


def _is_text(text: Any) -> bool:
    return bool((text.dtype, text.ndim, text.layout) == (types.uint8, 1, "C"))


def _word_at(typing: Any, text: Any, at: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _load(context, builder, text, arguments[0], arguments[1], _WORD, 8)

    return (types.int64(text, types.int64), generate) if _is_text(text) else None


def _repeated(builder: Any, byte: Any) -> Any:
    one = builder.insert_element(_VECTOR(None), builder.trunc(byte, _BYTE), _WORD(0))
    return builder.shuffle_vector(one, one, ir.VectorType(ir.IntType(32), WIDTH)(None))


def _matches(typing: Any, text: Any, at: Any, wanted: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        block = _load(context, builder, text, arguments[0], arguments[1], _VECTOR, WIDTH)
        found = ir.VectorType(ir.IntType(1), WIDTH)(None)
        for byte in cgutils.unpack_tuple(builder, arguments[2]):
            found = builder.or_(found, builder.icmp_unsigned("==", block, _repeated(builder, byte)))
        return builder.bitcast(found, _WORD)

    signature = types.int64(text, types.int64, types.UniTuple(types.int64, len(wanted)))
    return (signature, generate) if _is_text(text) else None


def _digit_bits(typing: Any, text: Any, at: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        block = _load(context, builder, text, arguments[0], arguments[1], _VECTOR, WIDTH)
        values = builder.sub(block, _repeated(builder, _WORD(48)))
        return builder.bitcast(builder.icmp_unsigned("<", values, _repeated(builder, _WORD(10))), _WORD)

    return (types.int64(text, types.int64), generate) if _is_text(text) else None


def _highest_bit(typing: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.sub(_WORD(63), builder.ctlz(arguments[0], cgutils.false_bit))

    return types.int64(types.int64), generate


def _lowest_bit(typing: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], cgutils.false_bit)

    return types.int64(types.int64), generate


def _count_bits(typing: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return types.int64(types.int64), generate


word_at = cast(Callable[[Bytes, int], int], intrinsic(_word_at))
"""Return the eight bytes at a position as one integer, the first byte lowest."""

matches = cast(Callable[[Bytes, int, tuple[int, ...]], int], intrinsic(_matches))
"""Return a bit for each of the 64 bytes at a position, the first lowest: whether it is one of some bytes."""

digit_bits = cast(Callable[[Bytes, int], int], intrinsic(_digit_bits))
"""Return a bit for each of the 64 bytes at a position: whether it is a digit."""

highest_bit = cast(Callable[[int], int], intrinsic(_highest_bit))
"""Return the place of the highest bit that is set, or -1."""

lowest_bit = cast(Callable[[int], int], intrinsic(_lowest_bit))
"""Return the place of the lowest bit that is set, or 64."""

count_bits = cast(Callable[[int], int], intrinsic(_count_bits))
"""Return how many bits are set."""
