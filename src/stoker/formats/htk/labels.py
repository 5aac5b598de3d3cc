"""`read_mlf`: master label files, as one class for each frame.

The index holds every segment, as its end and its class, so that filling a batch reads no file.
"""

import os
import re
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple, get_args

import numpy as np

from stoker.core.arrays import Array, Ints, offsets_of
from stoker.core.checks import check_choice, check_count
from stoker.core.errors import FormatError
from stoker.core.faults import Faults
from stoker.core.stream import Stream
from stoker.core.strings import Strings
from stoker.formats.htk.script import Keys, keys_of
from stoker.formats.text_blocks import TextBlock, scan_blocks
from stoker.io.derived import summary
from stoker.io.files import Files, PathLike, expand, open_lists
from stoker.io.index import Index, Portable, cached_index
from stoker.io.lines import line_number, split_lines
from stoker.source.base import Indexed, Source
from stoker.source.column import DenseColumn, Pieces
from stoker.source.table import Table

BLOCK_BYTES = 1 << 20  # About how much text a thread parses at a time.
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
    return read_mlf_with_boundaries(paths, states, classes=classes, keys=keys).select("data")


def read_mlf_with_boundaries(
    paths: PathLike | Iterable[PathLike],
    states: PathLike | None = None,
    *,
    classes: int | None = None,
    keys: Keys = "path",
) -> Source:
    """Return the classes as `data`, and as `boundaries` a uint8 1 at the first frame of each line."""
    check_choice("keys", keys, get_args(Keys))
    if classes is not None:
        check_count("classes", classes, 1)
    names = expand(paths)
    inputs = open_lists(names if states is None else [*names, os.path.expanduser(states)])
    # Batches read no file, so the inputs count as lists, which are compared whole.
    portable = Portable(
        "mlf", 1, _check, lambda index: (np.zeros(len(index.ids), np.int64),) * 2, lambda: inputs
    )
    build = partial(_build, inputs, len(names), keys)
    index = cached_index(("mlf", len(names), keys), inputs, lambda: build(None), portable=portable)
    if classes and summary(index.arrays["classes"]).most >= classes:
        build(classes)  # It raises, and names the line.
    rate = index.facts["rate"]
    labels = Stream("integer", (), np.dtype(np.int64), classes=classes or index.facts["classes"], rate=rate)
    columns = {
        "data": LabelColumn(index, labels),
        "boundaries": BoundaryColumn(index, Stream("integer", (), np.dtype(np.uint8), classes=2, rate=rate)),
    }
    return Indexed(Table(index.ids, columns, faults=index.faults), reads=inputs)


class LabelColumn(DenseColumn):
    """Record `i` has the segments from `firsts[i]` on, each with the frame at which it ends and a class."""

    sliceable = True

    def __init__(self, index: Index, stream: Stream) -> None:
        self.stream, self.lengths = stream, index.arrays["lengths"]
        self.firsts, self.ends, self.classes = (index.arrays[name] for name in ("firsts", "ends", "classes"))

    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        from stoker.formats.htk._kernels import fill_classes

        records, starts, counts = pieces.records, pieces.starts, pieces.counts
        fill_classes(self.firsts, self.ends, self.classes, records, starts, counts, out, at)


class BoundaryColumn(LabelColumn):
    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        from stoker.formats.htk._kernels import fill_boundaries

        fill_boundaries(self.firsts, self.ends, pieces.records, pieces.starts, pieces.counts, out, at)


class _MlfBlock(NamedTuple):
    """The utterances of one block of text."""

    file: int
    newlines: int
    ids: Strings
    lengths: Ints
    segments: Ints
    ends: Array
    classes: Array
    in_ticks: bool
    problems: dict[int, tuple[int, int, str]]  # With each, its line's number in the block, from 0, and text.


def _build(inputs: Files, count: int, keys: Keys, classes: int | None) -> Index:
    """Index the first `count` files. One more is the state list."""
    from stoker.formats.htk._kernels import PROBLEMS, TOO_HIGH

    states = read_states(inputs, count) if count < len(inputs) else None
    for file, name in enumerate(inputs.paths[:count]):
        if (start := split_lines(inputs.read_range(file, 0, 1 << 14), name)[:1]) != ["#!MLF!#"]:
            found = repr(start[0][:60]) if start else "nothing"
            problem = f"a master label file starts with the line #!MLF!#, but found {found}. Check the path."
            raise FormatError(problem, file=name)
    blocks = scan_blocks(partial(_parse, inputs, states, classes, keys), inputs, count, BLOCK_BYTES)
    ids = Strings.concat([block.ids for block in blocks])
    if not len(ids):
        raise FormatError("there are no utterances. Check the step that wrote it.", file=inputs.paths[0])
    faults, first, lines_before = Faults(ids), 0, [0] * count
    for block in blocks:
        for record, (code, line, text) in block.problems.items():
            words = f"{text!r}: {PROBLEMS[code].format(states=inputs.paths[-1], classes=classes)}"
            name, number = inputs.paths[block.file], lines_before[block.file] + line + 1
            error = FormatError(words, file=name, line=number, key=block.ids[record])
            if code == TOO_HIGH:  # The argument is wrong, not the record.
                raise error
            faults.merge({record: error}, first)
        first += len(block.ids)
        lines_before[block.file] += block.newlines
    errors = faults.checked()
    arrays = {
        "lengths": np.concatenate([block.lengths for block in blocks]),
        "firsts": offsets_of(np.concatenate([block.segments for block in blocks])),
        "ends": np.concatenate([block.ends for block in blocks]),
        "classes": np.concatenate([block.classes for block in blocks]),
    }
    facts = {
        "classes": len(states or ()) or int(arrays["classes"].max()) + 1,
        "rate": _FRAMES_A_SECOND if any(block.in_ticks for block in blocks) else None,
    }
    return Index(ids, inputs, arrays, facts, errors)


def _check(index: Index) -> None:
    ends, count = index.require("ends", np.int32, (None,), 1), len(index.ids)
    index.require("classes", np.int32, ends.shape, -1, int(index.facts["classes"]) - 1)
    firsts = index.require("firsts", np.int64, (count + 1,), 0, len(ends))
    index.require("lengths", np.int64, (count,), 0, np.append(0, ends)[firsts[1:]] * (np.diff(firsts) > 0))
    if index.facts["rate"] not in (None, _FRAMES_A_SECOND):
        raise ValueError("its rate is damaged")


def read_states(inputs: Files, file: int) -> Strings:
    name, text = inputs.paths[file], inputs.read_range(file)
    states = split_lines(text, name)
    if not len(states):
        raise FormatError("the state list is empty. It needs one name on each line.", file=name)
    if len(repeats := states.repeats()):
        i = repeats[0]
        problem = f"the state {states[i][:200]!r} is listed twice, so its class is unclear. Remove one."
        raise FormatError(problem, file=name, line=line_number(text, states.starts[i]))
    return states


def _parse(
    inputs: Files, states: Strings | None, classes: int | None, keys: Keys, block: TextBlock
) -> _MlfBlock:
    from stoker.formats.htk._kernels import TOO_HIGH, UNKNOWN_STATE, parse_labels

    start, stop = block.aligned(inputs, _END_OF_UTTERANCE)
    name, text = inputs.paths[block.file], inputs.read_range(block.file, start, stop - start)
    lines = split_lines(text, name)
    utterances, segments = np.empty((6, len(lines)), np.int64), np.empty((4, len(lines)), np.int64)
    numbered = states is None
    count, total, in_ticks = parse_labels(text, lines.starts, lines.ends, numbered, utterances, segments)
    name_starts, name_ends, lengths, sizes, problems, blamed = utterances[:, :count].copy()
    ends, label_starts, label_ends, segment_lines = (row[:total] for row in segments)
    labels = label_starts if states is None else states.find(Strings(text, label_starts, label_ends))
    for code, wrong in ((UNKNOWN_STATE, labels < 0), (TOO_HIGH, labels >= (classes or 1 << 31))):
        if len(places := np.flatnonzero(wrong)):
            owners, firsts = np.unique(np.searchsorted(np.cumsum(sizes), places, "right"), return_index=True)
            problems[owners], blamed[owners] = code, segment_lines[places[firsts]]
    bad, is_newline = np.flatnonzero(problems), text == 10
    numbers = np.flatnonzero(is_newline).searchsorted(lines.starts[blamed[bad]]) if len(bad) else bad
    return _MlfBlock(
        file=block.file,
        newlines=int(np.count_nonzero(is_newline)),
        ids=keys_of(Strings(text, name_starts, name_ends), keys).compact(),
        lengths=lengths * (problems == 0),
        segments=sizes,
        ends=ends.astype(np.int32),
        classes=labels.astype(np.int32),
        in_ticks=in_ticks,
        problems={
            i: (problems[i], number, lines[blamed[i]][:200])
            for i, number in zip(bad.tolist(), numbers.tolist(), strict=True)
        },
    )
