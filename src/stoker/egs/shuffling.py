"""The shuffle and subset commands, plain and chain."""

from array import array
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from stoker.egs.draws import Rand, shuffle_in_place
from stoker.egs.runs import Run, Summary
from stoker.formats.kaldi.cursor import float32
from stoker.formats.kaldi.egs.outline import Eg, Kind
from stoker.formats.kaldi.reading import TableReader, read_script
from stoker.formats.kaldi.specifiers import parse_rxfilename

Record = tuple[bytes, Eg]


def _through_slots(records: Iterable[Record], size: int, rand: Rand) -> Iterator[Record]:
    slots: dict[int, Record] = {}
    for record in records:
        slot = rand.integer(0, size - 1)
        if slot in slots:
            yield slots[slot]
        slots[slot] = record
    for slot in sorted(slots):
        yield slots.pop(slot)


def _shuffled_script(egs: TableReader[Eg], seed: int) -> Iterator[Record]:
    lines = list(read_script(egs.specifier.name))
    if egs.specifier.permissive:  # The order depends on how many can be read.
        lines = [line for line in lines if egs.read_entry(*line)]
    shuffle_in_place(lines, seed)
    return ((key, eg) for line, key, name in lines if (eg := egs.read_entry(line, key, name)))


def _shuffled_archive(egs: TableReader[Eg], seed: int) -> Iterator[Record]:
    """Hold the egs of a pipe, but only the keys and offsets of a file, which is then read again."""
    records = iter(egs)
    first = list(islice(records, 1))  # This opens the archive.
    if not (egs.cursor and egs.cursor.seekable):
        shuffle_in_place(piped := [*first, *records], seed)
        yield from piped
        return
    keys, key_ends, offsets = bytearray(), array("q", [0]), array("q")
    for key, _ in chain(first, records):
        keys += key
        key_ends.append(len(keys))
        offsets.append(egs.cursor.mark)
    shuffle_in_place(order := array("q", range(len(offsets))), seed)
    path = parse_rxfilename(egs.specifier.name).path
    for i in order:
        key = bytes(keys[key_ends[i] : key_ends[i + 1]])
        yield key, egs.read_at(path, offsets[i], key)


def shuffle(
    source: str,
    destination: str,
    *,
    srand: int = 0,
    buffer_size: int | None = None,
    kind: Kind | None = None,
    allow_commands: bool = False,
) -> Summary:
    """Copy egs from an rspecifier to a wspecifier in a random order, which `srand` decides.

    With `buffer_size`, that many egs are held and the shuffle is partial. Without, it is whole: a pipe is
    held in memory, but a file or an scp is not.
    """
    if buffer_size is not None and buffer_size < 0:
        raise ValueError(f"the buffer size cannot be {buffer_size}")
    with Run(destination, allow_commands=allow_commands) as run:
        summary, [writer], egs = run.summary, run.writers, run.egs(source, kind)
        if buffer_size:
            records = _through_slots(egs, buffer_size, Rand(srand))
        else:
            records = (_shuffled_archive if egs.specifier.kind == "ark" else _shuffled_script)(egs, srand)
        for key, eg in records:
            writer.write(key, eg)
            summary.read = summary.written = summary.written + 1
    return summary.finish()


def subset(
    source: str,
    destination: str,
    *,
    n: int = 1000,
    srand: int = 0,
    randomize_order: bool = True,
    kind: Kind | None = None,
    allow_commands: bool = False,
) -> Summary:
    """Copy `n` egs chosen at random, or all if there are fewer, from an rspecifier to a wspecifier."""
    if n < 0:
        raise ValueError(f"cannot keep {n} egs")
    rand, chosen = Rand(srand), list[Record]()
    with Run(destination, allow_commands=allow_commands) as run:
        summary, [writer], egs = run.summary, run.writers, run.egs(source, kind)
        for record in egs:
            summary.read += 1
            if summary.read <= n:
                chosen.append(record)
            elif rand.chance(float32(float32(n) / float32(summary.read))):
                chosen[rand.integer(0, n - 1)] = record
        if randomize_order:
            shuffle_in_place(chosen, srand)
        for key, eg in chosen:
            writer.write(key, eg)
        summary.written = len(chosen)
    return summary.finish()
