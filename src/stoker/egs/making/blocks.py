"""Many egs held by columns, and writing them."""

import io
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from stoker.core import memory
from stoker.core.arrays import Ints, offsets_of
from stoker.core.strings import Strings
from stoker.core.threads import map_on_threads
from stoker.formats.kaldi.egs.outline import Outline
from stoker.formats.kaldi.egs.writer import EgsWriter

_MOST_WAITING = 3


@dataclass(frozen=True, eq=False)
class EgBlock:
    """Eg `i` has the outline `outlines[shapes[i]]`, and item `i` of each of the payloads."""

    keys: Strings
    outlines: Sequence[Outline]
    shapes: Ints
    payloads: Sequence[Strings]

    def take(self, egs: Ints) -> "EgBlock":
        payloads = [column.take(egs) for column in self.payloads]
        return replace(self, keys=self.keys.take(egs), shapes=self.shapes[egs], payloads=payloads)


def items_of(column: Strings) -> list[bytes]:
    data, spans = column.data.data, zip(column.starts.tolist(), column.ends.tolist(), strict=True)
    return [bytes(data[start:end]) for start, end in spans]


class _Records:
    """The binary records of a block, as the addresses of their parts."""

    def __init__(self, block: EgBlock) -> None:
        templates = [[b" " + outline.binary[0], *outline.binary[2::2]] for outline in block.outlines]
        fixed, count = (
            Strings.of_bytes([part for parts in templates for part in parts]),
            len(block.payloads) + 1,
        )
        addresses, sizes = np.empty((2, len(block.keys), 2 * count), np.int64)
        for i, column in enumerate((block.keys, *block.payloads)):
            addresses[:, 2 * i] = column.starts + column.data.ctypes.data
            sizes[:, 2 * i] = column.ends - column.starts
        addresses[:, 1::2] = (fixed.starts + fixed.data.ctypes.data).reshape(-1, count)[block.shapes]
        sizes[:, 1::2] = (fixed.ends - fixed.starts).reshape(-1, count)[block.shapes]
        self._addresses, self._sizes, self._owners = addresses.reshape(-1), sizes.reshape(-1), (block, fixed)
        self._at = offsets_of(self._sizes)

    def write(self, archive: io.BufferedWriter) -> int:
        records = memory.empty((int(self._at[-1]),))
        memory.copy_from(self._addresses, self._sizes, records, self._at)
        archive.write(records.data)
        return len(self._owners[0].keys)


def write_blocks(blocks: Iterable[EgBlock], writer: EgsWriter) -> int:
    """Write the blocks, and return the number of egs."""
    count, archive = 0, writer.verbatim
    if archive is not None:
        threads = int(
            archive.seekable()
        )  # A pipe may block for ever, and only this thread can be interrupted.
        writes = (partial(_Records(block).write, archive) for block in blocks)
        return sum(map_on_threads(operator.call, writes, threads, ahead=_MOST_WAITING, name="stoker-writer"))
    for block in blocks:
        count += len(block.keys)
        columns = map(items_of, (block.keys, *block.payloads))
        for shape, key, *payloads in zip(block.shapes.tolist(), *columns, strict=True):
            writer.write(key, (block.outlines[shape], payloads))
    return count
