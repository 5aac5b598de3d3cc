"""`read_mlf`: master label files, as one class for each frame.

The index holds every segment, as its end and its class, so that filling a batch reads no file.
"""

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from stoker.core.arrays import Array, Ints, first_true, offsets_of
from stoker.core.errors import FormatError
from stoker.core.progress import progress
from stoker.core.stream import Stream
from stoker.core.strings import Strings
from stoker.formats.htk.records import Keys, check_keys, faults_of, keys_of
from stoker.io.files import Files, PathLike, expand, open_lists
from stoker.io.index import Index, cached_index
from stoker.io.lines import line_number, split_lines
from stoker.io.scans import Advance, map_scans
from stoker.source.base import Indexed, Source
from stoker.source.column import DenseColumn, Pieces
from stoker.source.table import Table

BLOCK_BYTES = 1 << 20  # About how much text a thread parses at a time.
_SEARCH_BYTES = 1 << 14
_END_OF_UTTERANCE = re.compile(rb"[\r\n][ \t]{0,80}\.[ \t]{0,80}[\r\n]")
_FRAMES_A_SECOND = 100.0


def read_mlf(
    paths: PathLike | Iterable[PathLike],
    states: PathLike | None = None,
    *,
    classes: int | None = None,
    keys: Keys = "path",
) -> Source:
    """Return frame labels as the int64 stream `data`, of shape (frames,).

    `paths` is a path, a glob or a list. A label's class is its position in the state list `states` or,
    without one, the fourth column. `classes` is the size of the model's output: a higher class is an error.
    A record's id is its name without `*/` and the extension, and with `keys="name"` also without folders.
    """
    table = mlf_table(paths, states, classes=classes, keys=keys)
    return Indexed(replace(table, columns={"data": table.columns["data"]}))


def mlf_table(
    paths: PathLike | Iterable[PathLike],
    states: PathLike | None = None,
    *,
    classes: int | None = None,
    keys: Keys = "path",
) -> Table:
    """Return the classes as `data`, and as `boundaries` a uint8 1 at the first frame of each line."""
    check_keys(keys)
    if classes is not None and classes < 1:
        raise ValueError(f"{classes=} must be at least 1")
    names = expand(paths)
    inputs = open_lists(names if states is None else [*names, os.path.expanduser(states)])
    options = "mlf", len(names), classes, keys
    index = cached_index(options, inputs, lambda: _build(inputs, len(names), classes, keys))
    rate = index.facts["rate"]
    labels = Stream("integer", (), np.dtype(np.int64), classes=index.facts["classes"], rate=rate)
    columns = {
        "data": LabelColumn(index, labels),
        "boundaries": BoundaryColumn(index, Stream("integer", (), np.dtype(np.uint8), classes=2, rate=rate)),
    }
    return Table(index.ids, columns, faults=index.faults)


class LabelColumn(DenseColumn):
    """Record `i` has the segments from `firsts[i]` on, each with the frame at which it ends and a class."""

    sliceable = True

    def __init__(self, index: Index, stream: Stream) -> None:
        self.stream, self.lengths = stream, index.arrays["lengths"]
        self.firsts, self.ends, self.classes = (index.arrays[name] for name in ("firsts", "ends", "classes"))

    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        from stoker.formats.htk._kernels import fill_classes

        fill_classes(
            self.firsts, self.ends, self.classes, pieces.records, pieces.starts, pieces.counts, out, at
        )


class BoundaryColumn(LabelColumn):
    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        from stoker.formats.htk._kernels import fill_boundaries

        fill_boundaries(self.firsts, self.ends, pieces.records, pieces.starts, pieces.counts, out, at)


@dataclass(frozen=True, eq=False)
class _Block:
    """The utterances in a run of lines. A problem comes with its line's number, from 0, and text."""

    file: int
    newlines: int
    ids: Strings
    lengths: Ints
    segments: Ints
    ends: Array
    classes: Array
    in_ticks: bool
    problems: Ints
    problem_lines: Ints
    problem_texts: Strings


def _parse_span(
    inputs: Files, options: tuple[Any, ...], span: tuple[int, int, int], advance: Advance
) -> _Block:
    block = _parse(inputs, *span, *options)
    advance(span[2] - span[1])
    return block


def _build(inputs: Files, count: int, classes: int | None, keys: Keys) -> Index:
    """Index the first `count` files. One more is the state list."""
    from stoker.formats.htk._kernels import PROBLEMS, TOO_HIGH

    states = _read_states(inputs, count) if count < len(inputs) else None
    spans = [span for file in range(count) for span in _spans(inputs, file)]
    with progress("Indexing labels", int(inputs.sizes[:count].sum())) as advance:
        blocks = list(
            map_scans(partial(_parse_span, inputs, (states, classes, keys)), spans, inputs, advance)
        )
    ids = Strings.concat([block.ids for block in blocks])
    if not len(ids):
        raise FormatError("there are no utterances. Check the step that wrote it.", file=inputs.paths[0])
    problems = np.concatenate([block.problems for block in blocks])
    firsts = offsets_of(np.array([len(block.ids) for block in blocks]))
    newlines = offsets_of(np.array([block.newlines for block in blocks]))
    files = np.array([block.file for block in blocks])

    def explain(record: int) -> FormatError:
        b = int(np.searchsorted(firsts, record, "right")) - 1
        block, i = blocks[b], record - firsts[b]
        problem = PROBLEMS[problems[record]].format(states=inputs.paths[-1], classes=classes)
        return FormatError(
            f"{block.problem_texts[i][:200]!r}: {problem}",
            file=inputs.paths[block.file],
            line=newlines[b] - newlines[np.searchsorted(files, block.file)] + block.problem_lines[i] + 1,
            key=ids[record],
        )

    if (record := first_true(problems == TOO_HIGH)) is not None:  # The argument is wrong, not the record.
        raise explain(record)
    faults = faults_of(np.flatnonzero(problems), ids, explain)
    arrays = {
        "lengths": np.concatenate([block.lengths for block in blocks]),
        "firsts": offsets_of(np.concatenate([block.segments for block in blocks])),
        "ends": np.concatenate([block.ends for block in blocks]),
        "classes": np.concatenate([block.classes for block in blocks]),
    }
    facts = {
        "classes": int(classes or len(states or ()) or int(arrays["classes"].max()) + 1),
        "rate": _FRAMES_A_SECOND if any(block.in_ticks for block in blocks) else None,
    }
    return Index(ids, Files.open([]), arrays, facts, faults)


def _read_states(inputs: Files, file: int) -> Strings:
    name, text = inputs.paths[file], inputs.read_range(file)
    states = split_lines(text, name)
    if not len(states):
        raise FormatError("the state list is empty. It needs one name on each line.", file=name)
    for i in states.repeats()[:1].tolist():
        problem = f"the state {states[i][:200]!r} is listed twice, so its class is unclear. Remove one."
        raise FormatError(problem, file=name, line=line_number(text, states.starts[i]))
    return states


def _spans(inputs: Files, file: int) -> Iterator[tuple[int, int, int]]:
    """Yield the file with the start and the end of each of its blocks, which hold whole utterances."""
    size, cuts, at = int(inputs.sizes[file]), [0], BLOCK_BYTES
    lines = split_lines(inputs.read_range(file, 0, _SEARCH_BYTES), inputs.paths[file])
    if not lines or lines[0] != "#!MLF!#":
        found = repr(lines[0][:60]) if lines else "nothing"
        problem = f"a master label file starts with the line #!MLF!#, but found {found}. Check the path."
        raise FormatError(problem, file=inputs.paths[file])
    while at < size:
        if end := _END_OF_UTTERANCE.search(inputs.read_range(file, at, _SEARCH_BYTES).data):
            cuts.append(at + end.end())
            at = cuts[-1] + BLOCK_BYTES
        else:
            at += _SEARCH_BYTES
    for start, stop in itertools.pairwise([*cuts, size]):
        yield file, start, stop


def _parse(
    inputs: Files, file: int, start: int, stop: int, states: Strings | None, classes: int | None, keys: Keys
) -> _Block:
    from stoker.formats.htk._kernels import TOO_HIGH, UNKNOWN_STATE, parse_labels

    text = inputs.read_range(file, start, stop - start)
    lines = split_lines(text, inputs.paths[file])
    utterances, segments = np.empty((6, len(lines)), np.int64), np.empty((4, len(lines)), np.int64)
    count, total, in_ticks = parse_labels(
        text, lines.starts, lines.ends, states is None, utterances, segments
    )
    name_starts, name_ends, lengths, sizes, problems, blamed = utterances[:, :count].copy()
    ends, label_starts, label_ends, segment_lines = (row[:total] for row in segments)
    labels = label_starts if states is None else states.find(Strings(text, label_starts, label_ends))
    for problem, wrong in ((UNKNOWN_STATE, labels < 0), (TOO_HIGH, labels >= (classes or np.inf))):
        found = np.flatnonzero(wrong)
        owners, firsts = np.unique(np.searchsorted(np.cumsum(sizes), found, "right"), return_index=True)
        problems[owners], blamed[owners] = problem, segment_lines[found[firsts]]
    bad = problems > 0
    starts = lines.starts[blamed]
    return _Block(
        file,
        int(np.count_nonzero(text == 10)),
        keys_of(Strings(text, name_starts, name_ends), keys).compact(),
        lengths * ~bad,
        sizes,
        ends.astype(np.int32),
        labels.astype(np.int32),
        in_ticks,
        problems,
        np.searchsorted(np.flatnonzero(text == 10), starts) if bad.any() else blamed,
        Strings(text, starts, np.where(bad, lines.ends[blamed], starts)).compact(),
    )
