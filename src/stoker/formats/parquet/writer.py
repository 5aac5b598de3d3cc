"""Writing Parquet that Hugging Face datasets loads. Coded audio and images are copied, and not compressed again."""

import io
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from stoker.core.arrays import Array, offsets_of
from stoker.core.errors import StokerError
from stoker.core.extras import needs_extra
from stoker.core.pixels import opencv
from stoker.core.stream import Stream
from stoker.formats.audio.column import coded_audio
from stoker.formats.writing import Part, Writer, is_audio, original_images
from stoker.source.column import Memo
from stoker.source.portions import Portion
from stoker.source.table import Table

with needs_extra("parquet"):
    import pyarrow as pa
    import pyarrow.parquet as pq

_GROUP_BYTES = 1 << 24
_SURVEYED_RECORDS = 1000
_FILE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])


def _is_image(stream: Stream) -> bool:
    return stream.shape is None and stream.dtype == np.uint8


class ParquetWriter(Writer):
    name = "Parquet"

    def __init__(self, streams: Mapping[str, Stream], part: Part) -> None:
        super().__init__(streams, {"data": part.base(padded=True) + part.ending})
        self._facts, self._waiting = part.facts, list[Any]()

    @classmethod
    def for_part(cls, part: Part, streams: Mapping[str, Stream]) -> list[Writer]:
        return [cls(streams, part)]

    @classmethod
    def holds(cls, stream: Stream) -> bool:
        if stream.kind in ("text", "object"):
            return stream.collate is None
        return _is_image(stream) or (stream.is_array and stream.dtype.kind != "c" and stream.frame_bytes > 0)

    @classmethod
    def check(cls, table: Table) -> None:
        super().check(table)
        if "id" in table.columns:
            raise StokerError("in Parquet the column 'id' holds the ids; rename the stream")

    @classmethod
    def survey(cls, table: Table) -> dict[str, Any]:
        """Fix the schema, which all parts must share. Objects have the type that the first ones show."""
        fields, features = [("id", pa.string())], dict[str, Any]()
        for name, column in table.columns.items():
            stream = column.stream
            if is_audio(column):
                given = _FILE
                features[name] = {"sampling_rate": stream.rate and int(stream.rate), "_type": "Audio"}
            elif _is_image(stream):
                given, features[name] = _FILE, {"_type": "Image"}
            elif stream.kind == "object":
                some = np.linspace(0, len(table) - 1, min(len(table), _SURVEYED_RECORDS), dtype=int)
                given = _objects(Portion(table, some), name, None).type
                given = pa.string() if pa.types.is_null(given) else given
            elif stream.kind == "text":
                given = pa.string()
            else:
                given = _nested(np.zeros((0, *stream.frame_shape), stream.dtype)).type
                given = pa.list_(given) if stream.timed else given
                if stream.names and stream.shape == ():
                    label = {"names": list(stream.names), "_type": "ClassLabel"}
                    given = pa.list_(pa.int64()) if stream.timed else pa.int64()
                    features[name] = {"feature": label, "_type": "Sequence"} if stream.timed else label
            fields.append((name, given))
        schema = pa.schema(fields, {"huggingface": json.dumps({"info": {"features": features}})})
        return {"schema": schema.serialize().to_pybytes()}

    def open(self, create: Callable[[str], io.BufferedWriter]) -> None:
        super().open(create)
        self._schema = pa.ipc.read_schema(pa.py_buffer(self._facts["schema"]))
        self._sink = _Sink()
        light = [field.name for field in self._schema if field.type != _FILE]
        codecs = {path: "snappy" if name in light else "none" for name, path in _leaves(self._schema)}
        self._file = pq.ParquetWriter(
            self._sink, self._schema, compression=codecs, use_dictionary=light, write_statistics=light
        )

    def encode(self, portion: Portion) -> Any:
        arrays = [_texts(portion, "id", list(portion.ids))]
        arrays += [self._array(portion, name, self._schema.field(name).type) for name in self.streams]
        return pa.record_batch(arrays, self._schema)

    def _array(self, portion: Portion, name: str, given: Any) -> Any:
        column = portion.table.columns[name]
        if is_audio(column):
            coded = portion.named(name, lambda some: coded_audio(column, some.records, Memo()))
            return pa.array([{"bytes": audio.data, "path": None} for audio in coded], _FILE)
        if _is_image(column.stream):
            originals = original_images(portion, name)
            contents = [x.data.tobytes() for x in originals] if originals else map(_png, portion.values(name))
            return pa.array([{"bytes": content, "path": None} for content in contents], _FILE)
        if column.stream.kind == "text":
            return _texts(portion, name, portion.values(name))
        if column.stream.kind == "object":
            return _objects(portion, name, given)
        frames, counts = portion.frames(name)
        values = _nested(frames)
        if column.stream.timed:
            values = pa.LargeListArray.from_arrays(offsets_of(counts), values)
        return values.cast(given)

    def write(self, encoded: Any) -> None:
        self._waiting.append(encoded)
        if sum(batch.nbytes for batch in self._waiting) >= _GROUP_BYTES:
            self._write_group()

    def finish(self) -> None:
        if self._waiting:
            self._write_group()
        self._file.close()
        self._sink.drain(self.out["data"])

    def _write_group(self) -> None:
        table = pa.Table.from_batches(self._waiting)
        self._file.write_table(table, row_group_size=table.num_rows)
        self._waiting = []
        self._sink.drain(self.out["data"])


class _Sink(io.BytesIO):
    """Stands between pyarrow and the file, since pyarrow writes a footer even when a failed job is collected."""

    def drain(self, file: io.BufferedWriter) -> None:
        with self.getbuffer() as data:
            file.write(data[: self.tell()])
        self.seek(0)

    def close(self) -> None:
        pass


def _leaves(schema: Any) -> list[tuple[str, str]]:
    """Return the column and the path of each of Parquet's own columns."""
    found = []
    for field in schema:
        pq.write_metadata(pa.schema([field]), empty := io.BytesIO())
        found += [(field.name, leaf.path) for leaf in pq.read_metadata(empty).schema]
    return found


def _nested(frames: Array) -> Any:
    values = pa.array(frames.reshape(-1))
    for size in reversed(frames.shape[1:]):
        values = pa.FixedSizeListArray.from_arrays(values, size)
    return values


def _texts(portion: Portion, name: str, texts: list[str]) -> Any:
    try:
        return pa.array(texts, pa.string())
    except UnicodeEncodeError as error:
        key = portion.ids[texts.index(error.object)]
        raise StokerError(f"record {key!r}: Parquet holds only UTF-8, which its {name!r} is not") from None


def _objects(portion: Portion, name: str, given: Any) -> Any:
    values = portion.values(name)
    try:
        array = pa.array(values)
        if given is None:
            return array
        schemas = [pa.schema({name: given}), pa.schema({name: array.type})]
        if pa.unify_schemas(schemas, promote_options="permissive").field(0).type != given:
            raise TypeError(f"they are {array.type}, but others are {given}")
        return pa.array(values, given)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise StokerError(
            f"the values of {name!r} around record {portion.ids[0]!r} do not fit one Parquet type ({error}). Leave "
            "the stream out, or turn it into text with json.dumps."
        ) from None


def _png(image: Array) -> bytes:
    order = {3: [2, 1, 0], 4: [2, 1, 0, 3]}.get(image.shape[2] if image.ndim == 3 else 1)
    return bytes(opencv().imencode(".png", image[:, :, order] if order else image)[1])
