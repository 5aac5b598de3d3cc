"""Translating the options of the CTF and CBF deserializers, and of users' own types, into native sources."""

import inspect
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from stoker.cntk.options import OptionBlock
from stoker.core.arrays import Array, offsets_of
from stoker.core.seeds import EpochSeed
from stoker.formats.cbf.columns import CbfColumn
from stoker.formats.cbf.source import read_cbf
from stoker.formats.cntk_streams import MOST_DIM
from stoker.formats.ctf.source import is_field_name, read_ctf
from stoker.source.base import Derived, Indexed, Source, table_of, traits_of
from stoker.source.column import ones
from stoker.source.memory_columns import ArrayColumn
from stoker.source.table import Table
from stoker.source.traits import Reads, Traits
from stoker.source.transform import Transform

CHUNK_BYTES = 32 << 20

# The options of any stream. Some cannot change what is read.
INPUT = ("definesMBSize", "maxSequenceLength", "transforms", "precision", "verbosity", "cacheIndex", "type")
CTF = ("file", "skipSequenceIds", "chunkSizeInBytes")
FIELD = ("dim", "format", "alias")

_MOST_DENSE_DIM = 1 << 24  # Short CTF samples are filled up, so no file size bounds it.


@dataclass(eq=False)
class BundleMember:
    """A native source whose streams have their final names, and what else the bundler must know of it."""

    source: Source
    inputs: Mapping[str, OptionBlock]  # The options of the streams that have any.
    chunks: int | None = None  # How many CNTK would cut it into. `None`: each record is read on its own.
    splits: bool = False  # Whether frame mode makes a sequence of each frame.
    text_keys: bool = False
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # Of samples that are no vectors.
    dense: Collection[str] = ()  # Streams of class numbers that are shown as dense vectors.
    broadcast: Collection[str] = ()
    boundaries: Mapping[str, str] = field(default_factory=dict)  # For labels, the stream of phone boundaries.
    sizes: str | None = None  # A stream without data, whose lengths count in place of the others'.
    transforms: dict[str, list[Any]] = field(default_factory=dict)  # Applied after the join.
    ten_views: bool = False


def inputs_of(options: OptionBlock, *, needed: bool = True) -> dict[str, OptionBlock]:
    """Return the blocks of a deserializer's streams, by name."""
    if not needed and "input" not in options:
        return {}
    block = options.block("input")
    block.check_syntax()
    inputs = {child.name: child for child in block.children()}
    if needed and not inputs:
        raise options.error("input has no streams", "input")
    return inputs


def precision(options: OptionBlock) -> Literal["float32", "float64"]:
    return "float64" if options.choice("precision", ("float", "double"), "float") == "double" else "float32"


def renamed(source: Source, names: Mapping[str, str], reads: Reads = None) -> Source:
    """Return the streams that are the values of `names`, called by its keys."""
    return Derived(partial(_select, names), source, Traits.of(reads))


def _select(names: Mapping[str, str], table: Table, draw: EpochSeed) -> Table:
    return replace(table, columns={new: table.column(old) for new, old in names.items()})


def _shape(stream: OptionBlock, *, sparse: bool) -> tuple[int, ...]:
    most = MOST_DIM - 1 if sparse else _MOST_DENSE_DIM
    shape = tuple(stream.integers("dim", least=1, most=most))
    if math.prod(shape) > most:
        raise stream.error(f"the sizes in dim multiply to more than {most:,}", "dim")
    return shape


def text_format(options: OptionBlock) -> BundleMember:
    inputs = inputs_of(options)
    fields, sparse = dict[str, str](), dict[str, bool]()
    for name, stream in inputs.items():
        stream.expect(INPUT, FIELD)
        if (alias := stream.text("alias", name)) in fields.values():
            raise stream.error(f"two streams cannot share the field {alias!r}", "alias")
        if not is_field_name(alias):
            raise stream.error(f"{alias!r:.60} cannot be the name of a field", "alias")
        fields[name], sparse[name] = alias, stream.choice("format", ("dense", "sparse")) == "sparse"
    shapes = {name: _shape(stream, sparse=sparse[name]) for name, stream in inputs.items()}
    sizing = [name for name, stream in inputs.items() if stream.flag("definesMBSize")]
    source = read_ctf(
        options.path("file"),
        fields,
        dims={name: math.prod(shape) for name, shape in shapes.items()},
        sparse=sparse,
        dtype=precision(options),
        skip_ids=options.flag("skipSequenceIds"),
        max_errors=options.integer("maxErrors", 0),
        defines_size=sizing[0] if len(sizing) == 1 else None,
    )
    table = table_of(source)
    if table.faults:  # Such as a sequence that lacks a stream, which no `maxErrors` allows.
        raise table.fault(min(table.faults))
    places = next(iter(table.columns.values())).places()
    assert places is not None
    chunks = _count_chunks(places.sizes, options.integer("chunkSizeInBytes", CHUNK_BYTES, least=1))
    return BundleMember(source, inputs, chunks, shapes=shapes)


def _count_chunks(sizes: Array, chunk_bytes: int) -> int:
    """Return how many chunks CNTK fills with sequences of these sizes."""
    totals, first, count = offsets_of(sizes), 0, 0
    while first < len(sizes):
        fitting = int(np.searchsorted(totals, totals[first] + min(chunk_bytes, totals[-1]), "right"))
        first, count = max(fitting - 1, first + 1), count + 1
    return count


def binary_format(options: OptionBlock) -> BundleMember:
    inputs = inputs_of(options, needed=False)
    for stream in inputs.values():
        stream.expect(INPUT, FIELD)
    shapes = {name: _shape(stream, sparse=True) for name, stream in inputs.items() if stream.owns("dim")}
    source = read_cbf(
        options.path("file"),
        {name: stream.text("alias", name) for name, stream in inputs.items()} or None,
        dims={name: math.prod(shape) for name, shape in shapes.items()},
        dtype=precision(options),
        keep_others=True,
    )
    inputs = {name: inputs.get(name, OptionBlock({}, name, options)) for name in source.streams}
    table, name = table_of(source), f"size of {', '.join(source.streams)}"
    column = next(iter(table.columns.values()))
    assert isinstance(column, CbfColumn)
    counts, chunks = column.index.arrays.get("sizes", ones(len(table))), column.index.facts["chunks"]
    sizes = ArrayColumn(np.empty((int(counts.sum()), 0), np.float32), counts)
    with_sizes = Indexed(replace(table, columns={**table.columns, name: sizes}), reads=traits_of(source))
    return BundleMember(with_sizes, inputs, chunks, shapes=shapes, sizes=name)


def _made(kind: str, options: OptionBlock) -> Any:
    """Return what one of `types` stands for. A callable that takes one argument gets the options."""
    given = options.types[kind]
    options.check_syntax()
    if isinstance(given, Source | Transform) or not callable(given):
        return given
    try:
        inspect.signature(given).bind(options)
    except TypeError:
        return given() if isinstance(given, type) else given
    return given(options)


def custom_source(kind: str, options: OptionBlock) -> BundleMember:
    source = _made(kind, options)
    if not isinstance(source, Source):
        raise TypeError(f"types[{kind!r}] must be or return a stoker.Source, not {source!r:.60}")
    inputs = inputs_of(options, needed=False) if options.owns("input") else {}
    own = list(source.streams)
    lone = own[0] if len(own) == len(inputs) == 1 else None
    names = {name: stream.text("alias", lone or name) for name, stream in inputs.items()}
    for name, alias in names.items():
        if alias not in own:
            raise inputs[name].error(f"{kind} has no stream {alias!r}; it has {own}")
    labels = {name: stream for name, stream in inputs.items() if stream.owns("labelDim")}
    classes = {name: (stream.integer("labelDim", least=1),) for name, stream in labels.items()}
    inputs = inputs or {name: OptionBlock({}, name, options) for name in own}
    return BundleMember(renamed(source, names) if names else source, inputs, splits=True, shapes=classes)


def custom_transform(kind: str, options: OptionBlock) -> list[Any]:
    made = _made(kind, options)
    return list(made) if isinstance(made, list | tuple) else [made]
