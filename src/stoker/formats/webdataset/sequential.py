"""Shards that can be read only from front to back: compressed tars, commands and standard input."""

import itertools
import sys
from collections import Counter, deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np

from stoker.core.arrays import Bytes
from stoker.core.errors import FormatError
from stoker.core.threads import map_on_threads
from stoker.formats.webdataset import codes as c
from stoker.formats.webdataset import scanning
from stoker.formats.webdataset.names import is_command
from stoker.formats.webdataset.records import (
    ShardOptions,
    in_records,
    index_records,
    record_bounds,
    table_of_index,
)
from stoker.io.files import Files
from stoker.io.pipes import read_command
from stoker.io.sequential import BLOCK_BYTES, blocks_of_file, blocks_of_pipe, content_of
from stoker.plan.order import permutation
from stoker.source.sequential import TABLE_BYTES
from stoker.source.table import Table

MOST_RECORD_BYTES = 1 << 31

_SHARDS_AHEAD, _READS_AHEAD = 2, 16  # The start of the next compressed shards is unpacked on other cores.
_SHARDS_MIXED = 4


class SequentialShards:
    """Calling this yields the records of all shards, as tables of about `TABLE_BYTES`.

    Among `files`, those without a size are commands and pipes.
    """

    def __init__(self, files: Files, options: ShardOptions) -> None:
        self.files, self.options = files, options
        self._facts: dict[str, Any] | None = None  # Of the first table of the first shard, in any order.

    def __call__(self, key: np.uint64 | None = None) -> Iterator[Table]:
        """With a `key`, the shards come in random order, and several take turns."""
        last, lost = None, Counter[str]()  # A table waits for the next, to count what is lost in between.
        for table in self._tables(key):
            if last is not None and len(table):
                yield replace(last, left_out=lost)
                lost = Counter()
            last = table if len(table) else last
            lost.update(table.left_out)
        if last is not None:
            yield replace(last, left_out=lost)

    def _tables(self, key: np.uint64 | None) -> Generator[Table, None, None]:
        count = len(self.files)
        shuffled = key is not None and count > 1
        if shuffled and self._facts is None:
            with closing(self._tables(None)) as tables:
                next(filter(len, tables), None)
        order = permutation(count, key).tolist() if key is not None else range(count)
        with closing(
            map_on_threads(self._started, order, _SHARDS_AHEAD, ahead=_SHARDS_AHEAD, name="stoker-unpack")
        ) as waiting:
            turns = deque(itertools.islice(waiting, _SHARDS_MIXED if shuffled else 1))
            try:
                while turns:
                    if (table := next(turns[0], None)) is None:
                        turns.popleft()
                        turns.extend(itertools.islice(waiting, 1))
                    else:
                        yield table
                        turns.rotate(-1)
            finally:
                for shard in turns:
                    shard.close()

    def _started(self, shard: int) -> Generator[Table, None, None]:
        """Return the tables of a shard, whose start is unpacked at once. A command starts only in its turn."""
        content = self._unpacked(shard)
        start = deque(itertools.islice(content, _READS_AHEAD if self.files.sizes[shard] >= 0 else 0))

        def tables() -> Generator[Table, None, None]:
            with closing(content):
                whole = itertools.chain((start.popleft() for _ in range(len(start))), content)
                for files, members, damage in _pieces(
                    self.files.paths[shard], whole, last_dot=self.options.last_dot
                ):
                    index = index_records(files, members, damage, self.options, self._facts)
                    self._facts = self._facts or (index.facts if len(index.ids) else None)
                    yield table_of_index(index, self.options)

        return tables()

    def spool(self) -> Table:
        """Return all records as one table."""
        files = self.files.spooling({i: self._unpacked(i) for i in range(len(self.files))})
        members, damage = scanning.scan(files, last_dot=self.options.last_dot)
        return table_of_index(index_records(files, in_records(members), damage, self.options), self.options)

    def _unpacked(self, shard: int) -> Generator[bytes, None, None]:
        name = self.files.paths[shard]
        with ExitStack() as stack:
            if self.files.sizes[shard] >= 0:
                blocks = blocks_of_file(self.files, shard, BLOCK_BYTES)
            else:
                if is_command(name):
                    pipe: BinaryIO = stack.enter_context(read_command(name.removeprefix("pipe:")))
                else:
                    pipe = sys.stdin.buffer if name == "-" else stack.enter_context(open(name, "rb"))
                blocks = blocks_of_pipe(pipe, BLOCK_BYTES)
            yield from content_of(name, blocks, 2 * BLOCK_BYTES, forgive=self.options.skip)


def _pieces(
    name: str, content: Iterator[bytes], *, last_dot: bool
) -> Iterator[tuple[Files, scanning.Members, Sequence[FormatError]]]:
    """Cut a tar between records. Yield each piece, its members, and for the last one any damage."""
    data: Bytes = np.zeros(0, np.uint8)
    base, state, wanted = 0, c.IN_MEMBERS, TABLE_BYTES
    while True:
        blocks, size = [data], len(data)
        while size < wanted and (block := next(content, None)) is not None:
            blocks.append(np.frombuffer(block, np.uint8))
            size += len(block)
        data = np.concatenate(blocks)
        del blocks
        found, tar = scanning.scan_tar(data, last_dot=last_dot, keep=False, state=state)
        members, position = in_records(found), int(tar[c.POSITION])
        files = Files.in_memory(f"{name} (counting from its unpacked byte {base})" if base else name, data)
        if size < wanted or tar[c.STATE] > c.AT_END:
            error = scanning.damage(name, tar, size, data[position:], base)
            yield files, scanning.whole(members, size), [error] if error else []
            return
        if len(members.rows):  # The last record may go on.
            last = record_bounds(members)[-2]
            cut = int(members.rows[last, c.START])
            if last:
                yield files, members.take(slice(last)), []
        else:
            cut = position if position <= size else 0
        state = tar[c.STATE] if cut == position else c.IN_MEMBERS
        data, base = data[cut:], base + cut
        if len(data) > MOST_RECORD_BYTES:
            problem = (
                f"a record is above {MOST_RECORD_BYTES:,} bytes, the limit for a pipe. Unpack the shard."
            )
            raise FormatError(problem, file=name, byte=base)
        wanted = min(max(TABLE_BYTES, 2 * len(data)), MOST_RECORD_BYTES + TABLE_BYTES)
