"""Translating the options of each built-in deserializer into native sources."""

import math
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from stoker.cntk.options import Options
from stoker.core.arrays import Array, offsets_of
from stoker.core.seeds import EpochSeed
from stoker.io.lines import read_text
from stoker.source.base import Derived, Indexed, Source, table_of, traits_of
from stoker.source.column import ones
from stoker.source.memory_columns import ArrayColumn
from stoker.source.table import Table
from stoker.source.traits import Traits

CHUNK_BYTES = 32 << 20
_CHUNK_FRAMES = 90_000

# Options that every deserializer, and every stream of one, may have. Most cannot change what is read.
DESERIALIZER = (
    "type", "module", "input", "maxErrors", "precision", "frameMode", "verbosity", "traceLevel", "cacheIndex",
    "keepDataInMemory", "hashSequenceKeys", "multiThreadedDeserialization",
)  # fmt: skip
INPUT = ("definesMBSize", "maxSequenceLength", "transforms", "precision", "verbosity", "cacheIndex", "type")
CTF = ("file", "skipSequenceIds", "chunkSizeInBytes")
HTK = ("scpFile", "dim", "contextWindow", "prefixPathInSCP", "expandToUtterance")
MLF = ("mlfFile", "mlfFileList", "labelMappingFile", "labelDim", "dim", "phoneBoundaries", "labelType")

_MOST_CONTEXT = 4096
_MOST_DENSE_DIM = 1 << 24  # Short CTF samples are filled up, so no file size bounds it.


@dataclass(eq=False)
class BundleMember:
    """A native source whose streams have their final names, and what else the bundler must know of it."""

    source: Source
    inputs: Mapping[str, Options]  # The options of the streams that have any.
    chunks: int | None = None  # How many CNTK would cut it into. `None`: each record is read on its own.
    splits: bool = False  # Whether frame mode makes a sequence of each frame.
    text_keys: bool = False
    shapes: Mapping[str, tuple[int, ...]] = field(
        default_factory=dict
    )  # Where a sample is not a plain vector.
    dense: Collection[str] = ()  # Streams of class numbers that are shown as dense vectors.
    broadcast: Collection[str] = ()
    boundaries: Mapping[str, str] = field(default_factory=dict)  # For labels, the stream of phone boundaries.
    sizes: str | None = None  # A stream without data, whose lengths count in place of the others'.
    steps: dict[str, list[Any]] = field(default_factory=dict)  # The transforms, applied after the join.
    ten_views: bool = False


def inputs_of(options: Options) -> dict[str, Options]:
    """Return the blocks of a deserializer's streams, by name."""
    block = options.block("input")
    block.check_syntax()
    inputs = {child.name: child for child in block.children()}
    if not inputs:
        raise options.error("input has no streams", "input")
    return inputs


def precision(options: Options) -> Literal["float32", "float64"]:
    return "float64" if options.choice("precision", ("float", "double"), "float") == "double" else "float32"


def renamed(source: Source, names: Mapping[str, str]) -> Source:
    """Return the streams that are the values of `names`, called by its keys."""
    return Derived(partial(_select, names), source, Traits())


def _select(names: Mapping[str, str], table: Table, draw: EpochSeed) -> Table:
    return replace(table, columns={new: table.column(old) for new, old in names.items()})


def _shape(stream: Options, *, sparse: bool) -> tuple[int, ...]:
    from stoker.formats.cntk_streams import MOST_DIM

    most = MOST_DIM - 1 if sparse else _MOST_DENSE_DIM
    shape = tuple(stream.integers("dim", least=1, most=most))
    if math.prod(shape) > most:
        raise stream.error(f"the sizes in dim multiply to more than {most:,}", "dim")
    return shape


def text_format(options: Options) -> Iterator[BundleMember]:
    from stoker.formats.ctf.source import is_field_name, read_ctf

    inputs = inputs_of(options)
    fields: dict[str, str] = {}
    for name, stream in inputs.items():
        stream.expect(INPUT, ("dim", "format", "alias"))
        if (alias := stream.text("alias", name)) in fields.values():
            raise stream.error(f"two streams cannot share the field {alias!r}", "alias")
        if not is_field_name(alias):
            raise stream.error(f"{alias!r:.60} cannot be the name of a field", "alias")
        fields[name] = alias
    sparse = {
        name: stream.choice("format", ("dense", "sparse")) == "sparse" for name, stream in inputs.items()
    }
    shapes = {name: _shape(stream, sparse=sparse[name]) for name, stream in inputs.items()}
    source = read_ctf(
        options.text("file"),
        fields,
        dims={name: math.prod(shape) for name, shape in shapes.items()},
        sparse=sparse,
        dtype=precision(options),
        skip_ids=options.flag("skipSequenceIds"),
        max_errors=options.integer("maxErrors", 0),
        defines_size=next((name for name, stream in inputs.items() if stream.flag("definesMBSize")), None),
    )
    table = table_of(source)
    if table.faults:  # Such as a sequence that lacks a stream, which no `maxErrors` allows.
        raise table.fault(min(table.faults))
    places = next(iter(table.columns.values())).places()
    assert places is not None
    chunks = _count_chunks(places.sizes, options.integer("chunkSizeInBytes", CHUNK_BYTES, least=1))
    yield BundleMember(source, inputs, chunks, shapes=shapes)


def _count_chunks(sizes: Array, chunk_bytes: int) -> int:
    """Return how many chunks CNTK fills with sequences of these sizes."""
    totals, first, count = offsets_of(sizes), 0, 0
    while first < len(sizes):
        fitting = int(np.searchsorted(totals, totals[first] + min(chunk_bytes, totals[-1]), "right"))
        first, count = max(fitting - 1, first + 1), count + 1
    return count


def binary_format(options: Options) -> Iterator[BundleMember]:
    from stoker.formats.cbf.columns import CbfColumn
    from stoker.formats.cbf.source import read_cbf

    inputs = {child.name: child for child in options.block("input").children()} if "input" in options else {}
    for stream in inputs.values():
        stream.expect(INPUT, ("dim", "format", "alias"))
    shapes = {name: _shape(stream, sparse=True) for name, stream in inputs.items() if stream.owns("dim")}
    source = read_cbf(
        options.text("file"),
        {name: stream.text("alias", name) for name, stream in inputs.items()} or None,
        dims={name: math.prod(shape) for name, shape in shapes.items()},
        dtype=precision(options),
        keep_others=True,
    )
    table, name = table_of(source), f"size of {', '.join(source.streams)}"
    column = next(iter(table.columns.values()))
    assert isinstance(column, CbfColumn)
    counts, chunks = column.index.arrays.get("sizes", ones(len(table))), column.index.facts["chunks"]
    sizes = ArrayColumn(np.empty((int(counts.sum()), 0), np.float32), counts)
    with_sizes = Indexed(replace(table, columns={**table.columns, name: sizes}), reads=traits_of(source))
    yield BundleMember(with_sizes, inputs, chunks, shapes=shapes, sizes=name)


def htk_features(stream: Options) -> BundleMember:
    from stoker.formats.htk import read_htk
    from stoker.transforms.features import Context

    stream.expect(INPUT, HTK)
    scp, dim = stream.text("scpFile"), stream.integer("dim", least=1)
    source = read_htk(scp, prefix=stream.text("prefixPathInSCP", "") or None)
    [stored] = source.streams["data"].frame_shape
    left, right = _context(stream)
    if left == right == 0 and dim % stored == 0 and dim // stored % 2:
        left = right = stream.integer("dim", most=stored * _MOST_CONTEXT) // stored // 2
    elif dim != stored:
        rule = "With a context, give exactly that" if left or right else "Give that, or an odd multiple of it"
        raise stream.error(
            f"the dimension is {dim}, but the frames in {scp} have {stored} values. {rule}.", "dim"
        )
    if left or right:
        source = source.transform(data=Context(left, right))
    return _speech(source, stream, broadcast=[stream.name] * stream.flag("expandToUtterance"))


def _context(stream: Options) -> tuple[int, int]:
    match stream.integers("contextWindow", 1, most=_MOST_CONTEXT):
        case [left, right]:
            return left, right
        case [width] if width % 2:
            return width // 2, width // 2
    raise stream.error("contextWindow must be an odd number of frames, or left:right", "contextWindow")


def htk_labels(stream: Options) -> BundleMember:
    from stoker.formats.htk.labels import read_mlf_with_boundaries

    stream.expect(INPUT, MLF)
    stream.choice("labelType", ("category",), "category")
    own_dim = stream.owns("dim") and not stream.owns("labelDim")
    classes = stream.integer(
        "dim" if own_dim or ("dim" in stream and "labelDim" not in stream) else "labelDim", least=1
    )
    source = read_mlf_with_boundaries(
        _label_files(stream), stream.text("labelMappingFile", "") or None, classes=classes
    )
    part = _speech(source, stream)
    if stream.flag("phoneBoundaries"):
        marks = f"{stream.name} boundaries"
        part.source = renamed(source, {stream.name: "data", marks: "boundaries"})
        part.boundaries = {stream.name: marks}
    return part


def _label_files(stream: Options) -> list[str]:
    if stream.owns("mlfFile") or "mlfFileList" not in stream:
        files = stream.value("mlfFile")
    elif len(files := stream.array("mlfFileList")) == 1:
        lines = read_text(stream.text("mlfFileList")).splitlines()
        files = [line.strip() for line in lines if line.strip()]
    files = files if isinstance(files, list | tuple) else [files]
    if not files or not all(isinstance(file, str | os.PathLike) for file in files):
        raise stream.error("expected the paths of one or more MLF files")
    return [os.fspath(file) for file in files]


def _speech(source: Source, stream: Options, broadcast: Collection[str] = ()) -> BundleMember:
    chunks = int(table_of(source).counted("data")[1].sum()) // _CHUNK_FRAMES + 1
    source = renamed(source, {stream.name: "data"})
    return BundleMember(
        source, {stream.name: stream}, chunks, splits=True, text_keys=True, broadcast=broadcast
    )


def each_input(open_stream: Callable[[Options], BundleMember], options: Options) -> Iterator[BundleMember]:
    """Open each stream as a deserializer of its own."""
    return map(open_stream, inputs_of(options).values())
