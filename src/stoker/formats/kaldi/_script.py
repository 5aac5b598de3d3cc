"""The kernel that runs the grammar of places over a whole list."""

from stoker.core.arrays import Bytes, Ints
from stoker.core.jit import inline, kernel
from stoker.formats.kaldi import grammar

_split_place = inline(grammar.split_place)


@kernel
def split_places(data: Bytes, starts: Ints, ends: Ints, out: Ints) -> None:
    """Fill a column of `out` with the six fields of each place."""
    for i in range(len(starts)):
        fields = _split_place(data, starts[i], ends[i])
        for field in range(6):
            out[field, i] = fields[field]
