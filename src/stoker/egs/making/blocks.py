"""Many egs held by columns, and writing them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from stoker.core import memory
from stoker.core.arrays import Array, Ints, offsets_of
from stoker.core.strings import Strings
from stoker.core.threads import map_on_threads
from stoker.formats.kaldi.egs.graphs import seal_all
from stoker.formats.kaldi.egs.outline import Eg, Outline
from stoker.formats.kaldi.egs.writer import EgsWriter

_MOST_WAITING = 3


@dataclass(frozen=True, eq=False)
class EgBlock:
    """Eg `i` has the outline `outlines[shapes[i]]`, and item `i` of each of the payloads.

    `unsealed` are the words and starts of graphs among them that still lack their properties.
    """

    keys: Strings
    outlines: Sequence[Outline]
    shapes: Ints
    payloads: Sequence[Strings]
    unsealed: tuple[Array, Ints] | None = None

    def egs(self) -> Iterator[tuple[bytes, Eg]]:
        columns = map(_items_of, (self.keys, *self.payloads))
        for shape, key, *payloads in zip(self.shapes.tolist(), *columns, strict=True):
            yield key, (self.outlines[shape], payloads)


def _items_of(column: Strings) -> list[bytes]:
    data, spans = column.data.data, zip(column.starts.tolist(), column.ends.tolist(), strict=True)
    return [bytes(data[start:end]) for start, end in spans]


def _sealed(block: EgBlock) -> EgBlock:
    if block.unsealed:
        seal_all(*block.unsealed)
    return block


def _records(block: EgBlock) -> memoryview:
    """Return the binary records of a block, end to end."""
    templates = [[b" " + outline.binary[0], *outline.binary[2::2]] for outline in block.outlines]
    fixed, count = Strings.of_bytes([piece for pieces in templates for piece in pieces]), len(templates[0])
    addresses, sizes = np.empty((2, len(block.keys), 2 * count), np.int64)
    for i, column in enumerate((block.keys, *block.payloads)):
        addresses[:, 2 * i] = column.starts + column.data.ctypes.data
        sizes[:, 2 * i] = column.ends - column.starts
    addresses[:, 1::2] = (fixed.starts + fixed.data.ctypes.data).reshape(-1, count)[block.shapes]
    sizes[:, 1::2] = (fixed.ends - fixed.starts).reshape(-1, count)[block.shapes]
    at = offsets_of(sizes.reshape(-1))
    records = memory.empty((int(at[-1]),))
    memory.copy_from(addresses.reshape(-1), sizes.reshape(-1), records, at)
    return records.data


def write_blocks(blocks: Iterable[EgBlock], writer: EgsWriter) -> int:
    """Write the blocks, and return the number of egs. A second thread for the long steps gains 15%."""
    count, archive = 0, writer.verbatim
    if archive is None:
        for block in map(_sealed, blocks):
            count += len(block.keys)
            for key, eg in block.egs():
                writer.write(key, eg)
        return count
    is_file = archive.seekable()  # A pipe may block for ever, and only this thread can be interrupted.

    def finish(block: EgBlock) -> tuple[int, memoryview]:
        records = _records(_sealed(block))
        return len(block.keys), records[archive.write(records) if is_file else 0 :]

    with closing(map_on_threads(finish, blocks, 1, ahead=_MOST_WAITING, name="stoker-writer")) as finished:
        for egs, unwritten in finished:
            count += egs
            if unwritten:
                archive.write(unwritten)
    return count
