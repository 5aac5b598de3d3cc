"""Translating the streams of CNTK's speech readers: HTK features, MLF labels, and Kaldi's tables."""

import logging
import math
import os
from dataclasses import replace

import numpy as np

from stoker.cntk.members import INPUT, BundleMember, renamed
from stoker.cntk.options import OptionBlock
from stoker.core.arrays import Array, Ints, first_true, spread
from stoker.core.errors import FormatError
from stoker.core.stream import Stream
from stoker.core.strings import Strings
from stoker.formats.htk import read_htk
from stoker.formats.htk.labels import read_mlf_with_boundaries, read_states
from stoker.io.files import open_lists
from stoker.io.lines import split_lines
from stoker.source.base import Indexed, Source, table_of, traits_of
from stoker.source.column import Column, Computed, DenseColumn, Pieces
from stoker.transforms import Context

log = logging.getLogger("stoker")

HTK = ("scpFile", "dim", "contextWindow", "prefixPathInSCP", "expandToUtterance")
MLF = ("mlfFile", "mlfFileList", "labelMappingFile", "labelDim", "dim", "phoneBoundaries", "labelType")
KALDI = ("scpFile", "dim", "contextWindow", "rx", "featureTransform")

_CHUNK_FRAMES = 90_000
_MOST_CONTEXT = 4096


def htk_features(stream: OptionBlock) -> BundleMember:
    stream.expect(INPUT, HTK)
    listing = stream.path("scpFile")
    source = read_htk(listing, prefix=stream.text("prefixPathInSCP", "") or None)
    table = table_of(source)
    if len(repeats := table.ids.take(table.ids.repeats()).unique()[0]):  # CNTK drops them all.
        if not len(kept := np.flatnonzero(repeats.find(table.ids) < 0)):
            problem = f"every key occurs more than once, such as {repeats[:3]}."
            raise FormatError(f"{problem} Give each record its own name.", file=listing)
        message = "%s: %d records are left out because they share a key with another, such as %s."
        log.warning(message, listing, len(table) - len(kept), repeats[:3])
        source = Indexed(table.take(kept, "duplicate key"), reads=traits_of(source))
    member = _member(_in_context(source, stream), stream)
    return replace(member, broadcast=[stream.name]) if stream.flag("expandToUtterance") else member


def htk_labels(stream: OptionBlock) -> BundleMember:
    classes, listing = _classes(stream), None
    if stream.owns("mlfFile") or "mlfFileList" not in stream:
        files = stream.value("mlfFile")
    elif len(files := stream.array("mlfFileList")) == 1:
        files = list(_lines(listing := stream.path("mlfFileList")))
    files = files if isinstance(files, list | tuple) else [files]
    if not files or not all(isinstance(file, str | os.PathLike) and str(file).strip() for file in files):
        option = "mlfFile" if "mlfFile" in stream else "mlfFileList"
        raise stream.error(f"{option} is empty, or holds something other than paths", option)
    source = read_mlf_with_boundaries(files, stream.text("labelMappingFile", "") or None, classes=classes)
    member, names = _member(source, stream), {stream.name: "data"}
    if stream.flag("phoneBoundaries"):
        member.boundaries = {stream.name: f"{stream.name} boundaries"}
        names[member.boundaries[stream.name]] = "boundaries"
    return replace(member, source=renamed(source, names, reads=listing))


def kaldi_features(stream: OptionBlock, allow_commands: bool) -> BundleMember:
    """`scpFile` lists keys with their frames, as `feat-to-len` does. They are looked up in the table of `rx`."""
    stream.expect(INPUT, KALDI)
    if stream.text("featureTransform", "") not in ("", "NO_FEATURE_TRANSFORM"):
        problem = "a featureTransform is not run. Apply it with nnet-forward, in rx or beforehand."
        raise stream.error(problem, "featureTransform")
    source, listing = _kaldi_table(stream, "rx", allow_commands), stream.path("scpFile")
    table, (keys, counts) = table_of(source), _lines(listing).split()
    if (i := first_true((records := table.ids.find(keys)) < 0)) is not None:
        raise FormatError(f"the table of {stream.path('rx')} lacks this key.", file=listing, key=keys[i])
    table = table.take(records)
    for i, (count, frames) in enumerate(zip(counts, table.counted("data")[1].tolist(), strict=True)):
        if count != str(frames) and i not in table.faults:
            problem = f"expected the number of frames, {frames}, but found {count!r}. Run feat-to-len again."
            raise FormatError(problem, file=listing, key=keys[i])
    source = Indexed(table, reads=[traits_of(source), listing, stream.path("rx")])
    return _member(_in_context(source, stream), stream)


def kaldi_labels(stream: OptionBlock, allow_commands: bool) -> BundleMember:
    """The table of `mlfFile` has alignments or one-hot posteriors. `labelMappingFile` lists their numbers."""
    classes, source = _classes(stream), _kaldi_table(stream, "mlfFile", allow_commands)
    table, reads = table_of(source), [stream.path("mlfFile")]
    if table.streams["data"].kind not in ("integer", "sparse"):
        raise stream.error(f"expected posteriors or alignments, but found {table.streams['data']}", "mlfFile")
    numbers = np.arange(classes)
    if mapping := stream.text("labelMappingFile", ""):
        reads.append(mapping)
        states = read_states(open_lists([mapping]), 0)[:classes]
        numbers = np.array([int(name) if name.isdecimal() and len(name) < 10 else -1 for name in states])
    column = _KaldiClasses(table.columns["data"], numbers, classes, reads[0])
    source = Indexed(replace(table, columns={"data": column}), reads=[traits_of(source), reads])
    return _member(source, stream)


class _KaldiClasses(Computed, DenseColumn):
    """The class of each frame: the position of its label among `numbers`."""

    def __init__(self, base: Column, numbers: Ints, classes: int, file: str) -> None:
        self.base, self.lengths, self.sliceable, self.file = base, base.lengths, base.sliceable, file
        self.stream = Stream("integer", (), np.dtype(np.int64), classes=classes)
        self.numbers, self.classes = np.unique(numbers, return_index=True)

    def fill(self, pieces: Pieces, out: Array, at: Ints) -> None:
        if self.base.stream.kind == "sparse":
            indptr, labels, weights = self.base.rows(pieces)
            if (np.diff(indptr) != 1).any() or (weights != 1).any():
                raise FormatError("each frame needs a single label, with the weight 1.", file=self.file)
        else:
            labels, _ = pieces.gather(self.base)
        found = self.numbers.searchsorted(labels) % len(self.numbers)
        if (i := first_true(self.numbers[found] != labels)) is not None:
            problem = f"the label {labels[i]} is not among the first labelDim of labelMappingFile."
            raise FormatError(problem, file=self.file)
        out[spread(at, pieces.counts)] = self.classes[found]


def _kaldi_table(stream: OptionBlock, option: str, allow_commands: bool) -> Source:
    """Return the table whose rspecifier is the content of an option's file."""
    from stoker.formats.kaldi.tables.source import read_kaldi

    if len(lines := _lines(stream.path(option))) != 1:
        raise stream.error(f"the file of {option} must hold one rspecifier, not {len(lines)} lines", option)
    if "|" in lines[0] and not allow_commands:
        problem = f"{option} names the command {lines[0]!r:.200}. To run it, pass allow_commands=True."
        raise stream.error(problem, option)
    return read_kaldi(lines[0], allow_commands=allow_commands)


def _lines(path: str) -> Strings:
    return split_lines(open_lists([os.path.expanduser(path)]).read_range(0), path)


def _classes(stream: OptionBlock) -> int:
    stream.expect(INPUT, MLF)
    stream.choice("labelType", ("category",), "category")
    named = [*filter(stream.owns, ("labelDim", "dim")), *filter(stream.find, ("labelDim", "dim")), "labelDim"]
    return stream.integer(named[0], least=1)


def _in_context(source: Source, stream: OptionBlock) -> Source:
    match stream.integers("contextWindow", 1, most=_MOST_CONTEXT):
        case [left, right]:
            pass
        case [width] if width % 2:
            left = right = width // 2
        case _:
            raise stream.error("contextWindow must be an odd number, or left:right", "contextWindow")
    dim, actual = stream.integer("dim", least=1), math.prod(source.streams["data"].frame_shape)
    if left == right == 0 and dim % actual == 0 and dim // actual % 2:
        left = right = stream.integer("dim", most=actual * _MOST_CONTEXT) // actual // 2
    elif dim != actual:
        rule = "With a context, give exactly that" if left or right else "Give that, or an odd multiple of it"
        problem = f"the dimension is {dim}, but the frames in {stream.path('scpFile')} have {actual} values"
        raise stream.error(f"{problem}. {rule}.", "dim")
    return source.transform(data=Context(left, right)) if left or right else source


def _member(source: Source, stream: OptionBlock) -> BundleMember:
    chunks = int(table_of(source).counted("data")[1].sum()) // _CHUNK_FRAMES + 1
    source, inputs = renamed(source, {stream.name: "data"}), {stream.name: stream}
    return BundleMember(source, inputs, chunks, splits=True, text_keys=True)
