"""Shards that can be read only from front to back: compressed tars, commands and standard input."""

import itertools
import sys
from collections import Counter, deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import BinaryIO

import numpy as np

from stoker.core.arrays import Bytes
from stoker.core.errors import FormatError
from stoker.formats.webdataset import codes as c
from stoker.formats.webdataset import scanning
from stoker.formats.webdataset.names import is_command
from stoker.formats.webdataset.records import Options, in_records, index_of, record_bounds, table_of_index
from stoker.io.files import Files
from stoker.io.pipes import read_command
from stoker.io.sequential import blocks_of_file, blocks_of_stream, unpacked, unpacker_for
from stoker.source.sequential import TABLE_BYTES
from stoker.source.table import Table

MOST_RECORD_BYTES = 1 << 31

_READ_BYTES = 1 << 20
_SHARDS_AHEAD, _READS_AHEAD = 2, 64  # The start of the next compressed shards is unpacked on other cores.


@dataclass(frozen=True)
class Shards:
    """Calling this yields the records of all shards, as tables of about `TABLE_BYTES`."""

    files: Files  # Those without a size are commands and pipes.
    options: Options

    def __call__(self) -> Iterator[Table]:
        held, lost = None, Counter[str]()  # A table waits for the next, to count what is lost in between.
        for table in self._tables():
            if held is not None and len(table):
                yield replace(held, left_out=lost)
                lost = Counter()
            held = table if len(table) else held
            lost.update(table.left_out)
        if held is not None:
            yield replace(held, left_out=lost)

    def _tables(self) -> Iterator[Table]:
        earlier = None
        with closing(self._contents()) as contents:
            for name, content in zip(self.files.paths, contents, strict=True):
                for files, members, damage in _blocks(name, content, self.options.last_dot):
                    index = index_of(files, members, damage, self.options, earlier)
                    earlier = earlier or (index.facts if len(index.ids) else None)
                    yield table_of_index(index, self.options)

    def spool(self) -> Table:
        """Return all records as one table."""
        files = self.files.spooling({i: self._unpacked(i) for i in range(len(self.files))})
        members, damage = scanning.scan(files, self.options.last_dot)
        return table_of_index(index_of(files, in_records(members), damage, self.options), self.options)

    def _contents(self) -> Generator[Iterator[bytes], None, None]:
        """Yield the unpacked bytes of each shard."""
        ahead: deque[tuple[Future[list[bytes]] | None, Generator[bytes, None, None]]] = deque()
        waiting, stopped = iter(range(1, len(self.files))), False

        def start_of(content: Iterator[bytes]) -> list[bytes]:
            return list(itertools.takewhile(lambda _: not stopped, itertools.islice(content, _READS_AHEAD)))

        def look_ahead() -> None:
            for i in itertools.islice(waiting, _SHARDS_AHEAD - len(ahead)):
                content = self._unpacked(i)
                early = self.files.sizes[i] >= 0  # A command starts only in its turn.
                ahead.append((pool.submit(start_of, content) if early else None, content))

        pool, current = ThreadPoolExecutor(_SHARDS_AHEAD, "stoker-unpack"), self._unpacked(0)
        try:
            look_ahead()
            yield current
            while ahead:
                start = deque(ahead[0][0].result() if ahead[0][0] else ())
                _, current = ahead.popleft()
                look_ahead()
                yield itertools.chain((start.popleft() for _ in range(len(start))), current)
        finally:
            stopped = True
            pool.shutdown(wait=False, cancel_futures=True)
            current.close()

    def _unpacked(self, shard: int) -> Generator[bytes, None, None]:
        name = self.files.paths[shard]
        with ExitStack() as stack:
            if self.files.sizes[shard] >= 0:
                blocks = blocks_of_file(self.files, shard, _READ_BYTES)
            else:
                if is_command(name):
                    stream: BinaryIO = stack.enter_context(read_command(name.removeprefix("pipe:")))
                else:
                    stream = sys.stdin.buffer if name == "-" else stack.enter_context(open(name, "rb"))
                blocks = blocks_of_stream(stream, _READ_BYTES)
            first = next(blocks, b"")
            whole, new = itertools.chain([first], blocks), unpacker_for(first)
            # If damage is forgiven here, the scan counts it, as a tar that is cut short.
            yield from (
                unpacked(name, whole, new, 2 * _READ_BYTES, forgive=self.options.skip) if new else whole
            )


def _blocks(
    name: str, content: Iterator[bytes], last_dot: bool
) -> Iterator[tuple[Files, scanning.Members, Sequence[FormatError]]]:
    """Cut a tar between records. Yield each piece, its members, and for the last one any damage."""
    data: Bytes = np.zeros(0, np.uint8)
    base, state, wanted = 0, c.IN_MEMBERS, TABLE_BYTES
    while True:
        parts, size = [data], len(data)
        while size < wanted and (block := next(content, None)) is not None:
            parts.append(np.frombuffer(block, np.uint8))
            size += len(block)
        data, tars = np.concatenate(parts), scanning.new_tars(1)
        del parts
        tars[0, c.STATE] = state
        found = scanning.scan_blocks(data, np.array([0, size]), np.array([0]), tars, last_dot, False)
        members, position = in_records(found), int(tars[0, c.POSITION])
        files = Files.in_memory(f"{name} (counting from its unpacked byte {base})" if base else name, data)
        if size < wanted or tars[0, c.STATE] > c.AT_END:
            error = scanning.damage(name, tars[0], size, data[position:], base)
            yield files, scanning.whole(members, size), [error] if error else []
            return
        if len(members.rows):  # The last record may go on.
            last = record_bounds(members)[-2]
            cut = int(members.rows[last, c.START])
            if last:
                yield files, members.take(slice(last)), []
        else:
            cut = position if position <= size else 0
        state = tars[0, c.STATE] if cut == position else c.IN_MEMBERS
        data, base = data[cut:], base + cut
        if len(data) > MOST_RECORD_BYTES:
            problem = (
                f"a record is above {MOST_RECORD_BYTES:,} bytes, the limit of a stream. Unpack the shard."
            )
            raise FormatError(problem, file=name, byte=base)
        wanted = min(max(TABLE_BYTES, 2 * len(data)), MOST_RECORD_BYTES + TABLE_BYTES)
