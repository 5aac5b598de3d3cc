"""Listing the members of tars.

A group of tars advances in rounds of one read. Where members are long, a round reads only around the next
header of each tar; where that would gain less than a round costs, it reads straight through.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from stoker.core import memory
from stoker.core.arrays import Bytes, Ints
from stoker.core.errors import FormatError
from stoker.core.progress import progress
from stoker.core.strings import Strings
from stoker.core.threads import REMOTE_THREADS, default_threads, map_on_threads
from stoker.formats.webdataset import codes as c
from stoker.io.files import Files
from stoker.io.scans import executor_of, map_scans

_HOP_BYTES = 1 << 13  # Enough for the headers of a few short members and a long one.
_TASKS = 256  # For an executor, whose number of workers is not known.
_AGAIN = "Copy or write it again, or pass on_error='skip' to read_webdataset."
_PROBLEMS = {
    c.BAD_HEADER: "expected a tar header, but its checksum or size is wrong. The shard is damaged. " + _AGAIN,
    c.BAD_EXTENSION: "an extended tar header is damaged or longer than 1 MB. " + _AGAIN,
    c.SPARSE: "sparse tar members cannot be read. Write the shard again without tar's --sparse.",
}


class _Rounds(NamedTuple):
    shards: int  # In a group, at most.
    round_bytes: int  # When a group reads straight through.
    hop_bytes: int  # Hopping pays once it passes more than this in a round.


_LOCAL, _REMOTE = _Rounds(32, 1 << 21, 1 << 18), _Rounds(8, 1 << 23, 1 << 21)


class Members(NamedTuple):
    """Files and hard links, in rows as `codes` describes. If `kept`, `text` has their first bytes."""

    rows: Ints
    text: Bytes
    kept: bool

    @classmethod
    def concat(cls, lists: Sequence["Members"]) -> "Members":
        rows, first, used = np.concatenate([each.rows for each in lists]), 0, 0
        for each in lists:
            places = rows[first : first + len(each.rows), c.NAME :]
            np.add(places, used, out=places, where=places >= 0)
            first, used = first + len(each.rows), used + len(each.text)
        return cls(rows, np.concatenate([each.text for each in lists]), lists[0].kept)

    def take(self, which: Ints | slice) -> "Members":
        return self._replace(rows=self.rows[which])

    def strings(self, start: int, end: int, skip: int = 0) -> Strings:
        """Return the text between two columns, without its first `skip` bytes."""
        return Strings(self.text, self.rows[:, start] + skip, self.rows[:, end].copy())

    def heads(self) -> Strings | None:
        """Return the first bytes of each member, if they were kept."""
        return self.strings(c.NAME_END, c.TEXT_END) if self.kept else None


def new_tars(count: int) -> Ints:
    return np.tile(np.array([0, 512, c.IN_MEMBERS]), (count, 1))


def scan_blocks(
    data: Bytes, bounds: Ints, shards: Ints, tars: Ints, *, last_dot: bool, keep: bool
) -> Members:
    from stoker.formats.webdataset import _kernels

    rows, text = memory.empty((len(data) // 512, c.TEXT_END + 1), np.int64), memory.empty((len(data),))
    count, used = _kernels.scan_blocks(data, bounds, shards, tars, last_dot, keep, rows, text)
    return Members(rows[:count].copy(), text[:used].copy(), keep)


def scan(files: Files, *, last_dot: bool) -> tuple[Members, list[FormatError]]:
    """Return the whole members of all tars in order, and what is wrong with the tars that are damaged."""
    rounds, threads = (_REMOTE, REMOTE_THREADS) if files.is_remote else (_LOCAL, default_threads())
    size = min(-(-len(files) // (_TASKS if executor_of(files) else threads)), rounds.shards)
    groups = np.split(np.arange(len(files)), range(size, len(files), size))
    scan_group, stopped = partial(_scan_group, files, rounds, last_dot=last_dot), False

    def go_on(amount: int) -> bool:
        advance(amount)
        return not stopped

    def here(function: Callable[[Ints], Any], items: Sequence[Ints]) -> Iterator[Any]:
        return stack.enter_context(closing(map_on_threads(function, items, threads)))

    with progress("Indexing shards", int(files.sizes.sum())) as advance, ExitStack() as stack:
        try:
            found, ends = zip(*map_scans(scan_group, groups, files, go_on, here=here), strict=True)
        finally:
            stopped = True
    members, tars = Members.concat(found), np.concatenate(ends)
    suspect = np.flatnonzero((tars[:, c.STATE] != c.AT_END) | (tars[:, c.POSITION] != files.sizes)).tolist()
    errors = [
        damage(files.paths[i], tars[i], int(files.sizes[i]), files.read_range(i, tars[i, c.POSITION], 512))
        for i in suspect
    ]
    if suspect:
        members = whole(members, files.sizes[members.rows[:, c.SHARD]])
    return members, [error for error in errors if error]


def _scan_group(
    files: Files, rounds: _Rounds, group: Ints, go_on: Callable[[int], bool], *, last_dot: bool
) -> tuple[Members, Ints]:
    """Return the members of some tars, and the state in which each tar ends."""
    shards, tars = group, new_tars(len(files))
    found, windows = [], np.full(len(shards), _HOP_BYTES)
    while True:
        positions, needed = tars[shards, c.POSITION], tars[shards, c.NEEDED]
        counts = np.clip(files.sizes[shards] - positions, 0, np.maximum(windows, needed))
        data, bounds = files.read(shards, positions, counts)
        found.append(scan_blocks(data, bounds, shards, tars, last_dot=last_dot, keep=rounds == _REMOTE))
        after, needed, state = tars[shards].T
        passed = int((after - positions).sum())
        live = (state <= c.AT_END) & (after + needed <= files.sizes[shards])
        if not (go_on(passed) and live.any()):
            break
        shards = shards[live]
        hop = _hop_length(found[-1].rows[:, c.SIZE], passed) * len(shards) > rounds.hop_bytes
        windows = np.full(len(shards), _HOP_BYTES if hop else rounds.round_bytes // len(shards))
    members = Members.concat(found)
    return members.take(np.argsort(members.rows[:, c.SHARD], kind="stable")), tars[group]


def _hop_length(sizes: Ints, passed: int) -> float:
    """Return about how far a hop goes, given the members in `passed` bytes: past one long or a few short."""
    hops = max(int(np.count_nonzero(sizes > _HOP_BYTES // 2)), len(sizes) // 4, 1)
    return passed / hops if passed > 2 * _HOP_BYTES * hops else 0


def resolve_links(members: Members) -> None:
    """Let each hard link stand for its target, if that is here."""
    rows = members.rows
    for shard in np.unique(rows[rows[:, c.SIZE] == c.LINK, c.SHARD]).tolist():
        mine = members.take(slice(*np.searchsorted(rows[:, c.SHARD], [shard, shard + 1])))
        latest: dict[str, Ints] = {}
        for row, name, target in zip(
            mine.rows, mine.strings(c.NAME, c.NAME_END), mine.strings(c.NAME_END, c.TEXT_END), strict=True
        ):
            if row[c.SIZE] == c.LINK and target in latest:
                row[[c.DATA, c.SIZE]] = latest[target][[c.DATA, c.SIZE]]
                row[c.TEXT_END] = row[c.NAME_END]  # None of its bytes are kept here.
            latest[name] = row


def scan_tar(data: Bytes, *, last_dot: bool, keep: bool, state: int = c.IN_MEMBERS) -> tuple[Members, Ints]:
    """Return the members in the bytes of one tar, or of a piece that starts in `state`, and the tar's row."""
    tars = new_tars(1)
    tars[0, c.STATE] = state
    return scan_blocks(
        data, np.array([0, len(data)]), np.array([0]), tars, last_dot=last_dot, keep=keep
    ), tars[0]


def whole(members: Members, sizes: Ints | int) -> Members:
    """Return the members that end within tars of these sizes."""
    return members.take(np.flatnonzero(members.rows[:, c.DATA] + members.rows[:, c.SIZE] <= sizes))


def damage(name: str, tar: Ints, size: int, rest: Bytes, base: int = 0) -> FormatError | None:
    """Return what is wrong with a tar whose scan began at byte `base` and has stopped before `rest`."""
    position, _, state = tar.tolist()
    if state == c.AT_END and not rest.any():
        return None
    if position + base == 0 and (state == c.BAD_HEADER or 0 < size < 512):
        problem = "expected a tar, plain or compressed by gzip, xz or bzip2. For others, use 'pipe:COMMAND'."
    elif state in _PROBLEMS:
        problem = _PROBLEMS[state]
    elif position > size:
        problem = f"the tar is cut short: its last member lacks {position - size} bytes. {_AGAIN}"
    else:
        problem = f"the tar is cut short: expected a whole member or the end marker. {_AGAIN}"
    return FormatError(problem, file=name, byte=base + min(position, size))
