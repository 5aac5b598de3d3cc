"""Writing WebDataset shards. Members have no owner or time, so equal records give equal bytes."""

import functools
import io
import json
import logging
import re
import struct
import tarfile
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from stoker.core.arrays import Array
from stoker.core.errors import StokerError
from stoker.core.pixels import EncodedImage
from stoker.core.stream import Stream
from stoker.core.strings import Strings
from stoker.formats.writing import IMAGE_TYPES, Part, Writer, is_audio, is_labels, original_images
from stoker.source.portions import Portion
from stoker.source.table import Table

log = logging.getLogger("stoker")

_HEADER = struct.Struct("100s24s11s13s6s358s")  # The name, size and checksum, and what follows each.
_BLANK = _HEADER.unpack(tarfile.TarInfo("").tobuf(tarfile.PAX_FORMAT))
_BLANK_SUM = int(_BLANK[4], 8) - sum(_BLANK[2])


def _key(text: str) -> str:
    """Return an id that readers will not cut at a dot, and that cannot lead out of a folder when unpacked."""
    if "." not in text and "/" not in text and "\0" not in text and text[:2] != "__":
        return text
    return re.sub(r"[.\0]|^/|/$|^_(?=_)", lambda found: "-" if found[0] == "_" else "_", text)


@functools.cache
def _ending(stream: str, extension: str) -> str:
    named = stream.lower().rpartition(".")[2] in (extension, {"jpg": "jpeg"}.get(extension))
    return f".{stream}" if named or not extension else f".{stream}.{extension}"


def tar_member(name: str, *content: Any) -> list[Any]:
    """Return the buffers that make up a member."""
    size = sum(map(len, content))
    return [_tar_header(name, size), *content, bytes(-size % tarfile.BLOCKSIZE)]


def _tar_header(name: str, size: int) -> bytes:
    """Fill in a blank header, which is twenty times as quick as `tarfile`, unless an extended one is needed."""
    if len(name) > 100 or not name.isascii() or size >= 8**11:
        info = tarfile.TarInfo(name)
        info.size = size
        return info.tobuf(tarfile.PAX_FORMAT, "utf-8")
    spelt, digits = name.encode(), b"%011o" % size
    checksum = b"%06o" % (_BLANK_SUM + sum(spelt) + sum(digits))
    return _HEADER.pack(spelt, _BLANK[1], digits, _BLANK[3], checksum, _BLANK[5])


class TarWriter(Writer):
    name = "WebDataset"
    needs_distinct_ids = True

    @classmethod
    def for_part(cls, part: Part, streams: Mapping[str, Stream]) -> list[Writer]:
        return [cls(streams, {"data": part.base(padded=True) + part.ending})]

    @classmethod
    def holds(cls, stream: Stream) -> bool:
        return stream.kind != "sparse" and stream.collate is None

    @classmethod
    def check(cls, table: Table) -> None:
        super().check(table)
        names = list(table.columns)
        if len({name.lower() for name in names}) < len(names) or "/" in "".join(names):
            raise StokerError(f"fields in {cls.name} ignore case and cannot hold '/'; rename {names}")
        keys = Strings.of(map(_key, table.ids))
        if len(unfit := np.union1d(keys.repeats(), np.flatnonzero(keys.starts == keys.ends))):
            raise StokerError(
                f"{cls.name} needs distinct ids, but {table.ids[int(unfit[0])]!r} is empty or like an earlier one"
            )
        if changed := next((key for key in table.ids if key != _key(key)), None):
            log.warning(
                "WebDataset cuts names at a dot, so ids such as %r are written as %r", changed, _key(changed)
            )

    def encode(self, portion: Portion) -> bytes:
        buffers: list[Any] = []
        fields = [list(self._members(portion, name, stream)) for name, stream in self.streams.items()]
        for key, *members in zip(map(_key, portion.ids), *fields, strict=True):
            for name, (extension, head, body) in zip(self.streams, members, strict=True):
                buffers += tar_member(key + _ending(name, extension), head, body)
        return b"".join(buffers)

    def finish(self) -> None:
        self.out["data"].write(bytes(2 * tarfile.BLOCKSIZE))

    def _members(self, portion: Portion, name: str, stream: Stream) -> Iterator[tuple[str, bytes, Any]]:
        """Yield each record's extension, header and bytes."""
        is_class = is_labels(stream) and not stream.timed
        column = portion.table.columns[name]
        sounds, rates = is_audio(column), None if stream.rate else column.rates()
        for i, value in enumerate(original_images(portion, name) or portion.values(name)):
            if isinstance(value, EncodedImage):
                yield IMAGE_TYPES[value.data[:2].tobytes()], b"", value.data
            elif isinstance(value, str):
                yield "txt", b"", value.encode("utf-8", "surrogateescape")
            elif isinstance(value, bytes):
                yield "", b"", value
            elif stream.kind == "object":
                yield "json", b"", _as_json(value, portion.ids[i], name)
            elif is_class:
                yield "cls", b"", b"%d" % value
            elif sounds:
                rate = round(stream.rate or 0) if rates is None else int(rates[portion.records[i]])
                yield "wav", *_as_wav(value, rate)
            else:
                array = np.asarray(value, stream.dtype, "C")
                yield "npy", _npy_header(array.dtype, array.shape), array.reshape(-1).view(np.uint8)


def _as_json(value: Any, key: str, name: str) -> bytes:
    try:
        return json.dumps(value).encode()
    except (TypeError, ValueError) as error:
        raise StokerError(
            f"record {key!r}: stream {name!r} can be written only as JSON, but {error}"
        ) from None


@functools.lru_cache(maxsize=4096)
def _npy_header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    return header.getvalue()


def _as_wav(samples: Array, rate: int) -> tuple[bytes, Array]:
    """Return 16-bit PCM if that keeps every sample, and otherwise floats."""
    with np.errstate(invalid="ignore"):
        short = (samples * 32768).astype("<i2")
    data, code = (short, 1) if np.array_equal(short, samples * 32768) else (np.ascontiguousarray(samples), 3)
    channels = int(np.prod(samples.shape[1:]))
    frame = channels * data.itemsize
    riff = struct.pack("<4sI4s4sI", b"RIFF", 36 + data.nbytes, b"WAVE", b"fmt ", 16)
    form = struct.pack("<HHIIHH", code, channels, rate, rate * frame, frame, 8 * data.itemsize)
    head = riff + form + struct.pack("<4sI", b"data", data.nbytes)
    return head, data.reshape(-1).view(np.uint8)
