"""CNTK's bundler: the streams of all deserializers, joined by key into one native source."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from stoker.cntk import images, members, speech
from stoker.cntk.members import BundleMember, custom_source
from stoker.cntk.minibatch import StreamForm, StreamInformation
from stoker.cntk.options import OptionBlock, OptionError
from stoker.core.arrays import Ints, first_true
from stoker.core.errors import FormatError
from stoker.core.seeds import EpochSeed
from stoker.core.strings import Strings
from stoker.core.urls import is_url
from stoker.formats.images import ten_views
from stoker.source.base import Derived, Source, table_of, traits_of
from stoker.source.column import ones
from stoker.source.combined import Chained
from stoker.source.compose import Joined
from stoker.source.table import Table
from stoker.source.traits import Traits

log = logging.getLogger("stoker")

# What any deserializer may have. Most cannot change what is read, and the last are for all its streams.
DESERIALIZER = (
    "type", "module", "input", "maxErrors", "precision", "frameMode", "verbosity", "traceLevel", "cacheIndex",
    "keepDataInMemory", "hashSequenceKeys", "multiThreadedDeserialization", "definesMBSize", "maxSequenceLength",
)  # fmt: skip


class _DeserializerType(NamedTuple):
    options: Sequence[str]
    open: Callable[[OptionBlock], BundleMember]
    per_stream: bool = False  # Whether each stream is a deserializer of its own.


DESERIALIZER_TYPES = {
    "CNTKTextFormatDeserializer": _DeserializerType((*members.CTF, *members.FIELD), members.text_format),
    "CNTKBinaryFormatDeserializer": _DeserializerType(("file",), members.binary_format),
    "HTKFeatureDeserializer": _DeserializerType(speech.HTK, speech.htk_features, per_stream=True),
    "HTKMLFDeserializer": _DeserializerType(speech.MLF, speech.htk_labels, per_stream=True),
    "ImageDeserializer": _DeserializerType(images.IMAGES, images.image_files),
    "Base64ImageDeserializer": _DeserializerType(images.IMAGES, partial(images.image_files, base64=True)),
}


@dataclass(frozen=True, eq=False)
class Bundle:
    source: Source
    forms: Mapping[str, StreamForm]
    counted: Sequence[str]  # The streams whose longest gives the size of a sequence.
    chunks: int | None

    @property
    def varies(self) -> bool:
        """Whether sweeps differ in more than their order."""
        return bool(traits_of(self.source).varies)

    @property
    def remote(self) -> bool:
        files = traits_of(self.source).files
        return any(is_url(file) if isinstance(file, str) else file.is_remote for file in files)

    def sweep(self, draw: EpochSeed) -> tuple[Table, Ints]:
        """Return the streams to deliver in one sweep, and the size of each sequence, which is at least 1."""
        table = table_of(self.source, draw)
        sizes = reduce(np.maximum, (table.counted(name)[1] for name in self.counted), ones(len(table)))
        names = [*self.forms, *(form.boundaries for form in self.forms.values() if form.boundaries)]
        return replace(table, columns={name: table.columns[name] for name in names}), sizes


def open_deserializer(options: OptionBlock) -> list[BundleMember]:
    if (name := options.kind(DESERIALIZER_TYPES)) in options.types:
        return [custom_source(name, options)]
    kind = DESERIALIZER_TYPES[name]
    options.expect(DESERIALIZER, kind.options)
    return [*map(kind.open, members.inputs_of(options).values() if kind.per_stream else [options])]


def bundle(opened: Sequence[BundleMember], reader: OptionBlock, *, frame_mode: bool) -> Bundle:
    """Join the opened deserializers. The first is the primary, which gives the order."""
    names = Counter(name for member in opened for name in member.source.streams)
    if repeated := [name for name, count in names.items() if count > 1]:
        raise reader.error(f"two streams are called {repeated[0]!r}; their names must differ")
    if opened[0].broadcast:
        raise reader.error("the first stream cannot be broadcast, because it gives the others their length")
    if frame_mode and any(member.boundaries for member in opened):
        raise reader.error("phoneBoundaries cannot be combined with frame mode")
    inputs = {name: stream for member in opened for name, stream in member.inputs.items()}
    defining = [name for name, stream in inputs.items() if stream.flag("definesMBSize")]
    # Streams that have it from one block around them count together.
    if len({id(entry.owner) for name in defining if (entry := inputs[name].find("definesMBSize"))}) > 1:
        raise reader.error(f"only one stream can define the minibatch size, but {defining} all do")

    source = _joined(opened, reader)
    for name, stream in inputs.items():
        if "maxSequenceLength" in stream:
            source = _without_long(source, name, stream.integer("maxSequenceLength", least=1))
    if not len(source):
        raise reader.error(f"there are no sequences of {', '.join(names)}")
    if any(member.ten_views for member in opened):
        source = ten_views(source)
    transforms = {name: own for member in opened for name, own in member.transforms.items()}
    for name, stream in inputs.items():
        if name not in transforms and stream.owns("transforms"):
            transforms[name] = images.native_transforms(images.steps_of(stream))
    if transforms:
        source = source.transform(transforms)
    if frame_mode:
        whole = [name for member in opened if not member.splits for name in member.source.streams]
        source = Derived(partial(single_samples, whole), source, Traits())

    table, forms, counted = table_of(source), dict[str, StreamForm](), list[str]()
    dtype = np.dtype(members.precision(reader))
    for member in opened:
        counted += [member.sizes] if member.sizes else member.source.streams
        for name in member.source.streams:
            if name != member.sizes and name not in member.boundaries.values():
                shape, storage, one_hot = _sample(table, name, member)
                info = StreamInformation(
                    name, len(forms), storage, dtype, shape, defines_mb_size=name in defining
                )
                timed = table.columns[name].stream.timed and not frame_mode
                forms[name] = StreamForm(
                    info, timed=timed, one_hot=one_hot, boundaries=member.boundaries.get(name), dtype=dtype
                )
    counted = [name for name in defining or counted if table.columns[name].lengths is not None]
    return Bundle(source, forms, counted, opened[0].chunks)


def _joined(opened: Sequence[BundleMember], reader: OptionBlock) -> Source:
    if len(opened) == 1:
        return opened[0].source
    numeric = reader.flag("useNumericSequenceKeys", not any(member.text_keys for member in opened))
    sources = [Derived(_numeric_keys, each.source, Traits()) if numeric else each.source for each in opened]
    broadcast = [name for member in opened for name in member.broadcast]
    return Joined([(None, source) for source in sources], drop=True, broadcast=broadcast, first_wins=True)


def _numeric_keys(table: Table, draw: EpochSeed) -> Table:
    """Take the leading zeros off keys that are numbers, so that 007 is the partner of 7."""
    ids, starts = table.ids, table.ids.starts.copy()
    padded = np.flatnonzero(ids.ends - starts > 1)
    padded = padded[ids.data[starts[padded]] == ord("0")]
    zeros = [len(key) - len(key.lstrip("0") or "0") if key.isdecimal() else 0 for key in ids.take(padded)]
    starts[padded] += np.array(zeros, np.int64)
    return replace(table, ids=Strings(ids.data, starts, ids.ends)) if len(padded) else table


def _without_long(source: Source, name: str, longest: int) -> Source:
    table = table_of(source)
    if not len(over := np.flatnonzero(table.counted(name)[1] > longest)):
        return source
    message = "left out %d sequences with more than %d samples of %r: %r"
    log.warning(message, len(over), longest, name, table.ids.take(over))
    return source.filter(max_frames=longest, by=name)


def single_samples(names: Sequence[str], table: Table, draw: EpochSeed) -> Table:
    """Return the table without the time axis of these streams, which frame mode does not split."""
    columns = dict(table.columns)
    for name in names:
        if columns[name].stream.timed:
            lengths = table.counted(name)[1]
            if (record := first_true(lengths > 1)) is not None:
                raise FormatError(
                    f"frame mode splits only HTK and MLF utterances, but {name!r} has a sequence of "
                    f"{lengths[record]} samples. Turn frame mode off.",
                    key=table.ids[record],
                )
            columns[name] = Chained([columns[name]], [len(table)])  # A wrapper whose stream can be changed.
            columns[name].stream = replace(columns[name].stream, timed=False)
    return replace(table, columns=columns)


def _sample(table: Table, name: str, member: BundleMember) -> tuple[Any, str, bool]:
    """Return the shape of a stream's samples, their storage format, and whether they are class numbers."""
    stream, given = table.columns[name].stream, member.shapes.get(name)
    if stream.kind in ("text", "object"):
        raise OptionError(f"stream {name!r} holds {stream.kind}, but a minibatch holds only numbers")
    if stream.kind == "integer" and stream.shape == () and (given or stream.classes):
        return given or stream.classes, "dense" if name in member.dense else "sparse", True
    if stream.shape is None:
        return table.probe(lambda record: table.value(name, record)).shape, "dense", False
    fits = given is not None and np.prod(given) == np.prod(stream.shape)  # A transform may have changed it.
    return given if fits else stream.shape, "sparse" if stream.kind == "sparse" else "dense", False


def invalid_sequences(table: Table, *, frame_mode: bool, truncated: bool) -> dict[int, FormatError]:
    """Return an error for each sequence that is known to be invalid before it is read."""
    faults = {record: table.fault(record) for record in table.faults}
    names = [name for name, stream in table.streams.items() if truncated or (frame_mode and stream.timed)]
    for name in names[1:]:
        first, other = table.counted(names[0])[1], table.counted(name)[1]
        for record in np.setdiff1d(np.flatnonzero(first != other), list(faults)).astype(int).tolist():
            faults[record] = FormatError(
                f"{names[0]!r} has {first[record]} samples, but {name!r} has {other[record]}. "
                f"{'Truncated' if truncated else 'Frame'} mode needs streams of equal length.",
                key=table.ids[record],
            )
            if truncated:
                raise faults[record]
    return faults
