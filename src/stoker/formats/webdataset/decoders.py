"""What a field's extension means, and decoding the fields that are neither arrays, audio nor images."""

import io
import json
import math
import pickle
import struct
from typing import Any

import numpy as np

from stoker.core.extras import needs_extra
from stoker.core.pixels import IMAGE_EXTENSIONS
from stoker.formats.audio.containers import AUDIO_EXTENSIONS
from stoker.formats.fields import Decoder
from stoker.io.lines import mark_size

_TENBIN_CHUNK = struct.Struct("<8sq")


def _text(data: bytes) -> str:
    return data[mark_size(data, None) :].decode()


def _integer(data: bytes) -> np.int64:
    return np.int64(int(_text(data)))


def _npy(data: bytes) -> Any:
    return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)


def _npz(data: bytes) -> dict[str, Any]:
    with np.lib.npyio.NpzFile(io.BytesIO(data), allow_pickle=False) as arrays:
        return dict(arrays)


def _msgpack(data: bytes) -> Any:
    with needs_extra("shards"):
        import msgpack
    return msgpack.unpackb(data)


def _cbor(data: bytes) -> Any:
    with needs_extra("shards"):
        import cbor2
    return cbor2.loads(data)


def _tenbin(data: bytes) -> list[Any]:
    """An array is two padded chunks: its type, a note, its rank and its shape; then its values."""
    chunks, at = [], 0
    while at < len(data):
        magic, size = _TENBIN_CHUNK.unpack_from(data, at)
        at += _TENBIN_CHUNK.size
        if magic != b"~TenBin~" or not 0 <= size <= len(data) - at:
            raise ValueError("a chunk is damaged")
        chunks.append(data[at : at + size])
        at += 64 * math.ceil(size / 64)
    return [
        np.frombuffer(values, head[:8].rstrip(b"\0").decode()).reshape(np.frombuffer(head[24:], "<i8")).copy()
        for head, values in zip(chunks[::2], chunks[1::2], strict=True)
    ]


def _torch(data: bytes) -> Any:
    with needs_extra("torch"):
        import torch
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)


DECODERS: dict[str, Decoder] = {
    "bytes": bytes,
    "cbor": _cbor,
    "integer": _integer,
    "json": json.loads,
    "msgpack": _msgpack,
    "npy_object": _npy,
    "npz": _npz,
    "pickle": pickle.loads,
    "tenbin": _tenbin,
    "text": _text,
    "torch": _torch,
}
KINDS = sorted([*DECODERS, "audio", "image", "npy"])
UNPICKLED = ("pickle", "torch")

_KIND_OF = {
    **dict.fromkeys(AUDIO_EXTENSIONS, "audio"),
    **dict.fromkeys(IMAGE_EXTENSIONS, "image"),
    **dict.fromkeys(("txt", "text", "transcript"), "text"),
    **dict.fromkeys(("cls", "cls2", "index", "inx", "id"), "integer"),
    **dict.fromkeys(("json", "jsn"), "json"),
    **dict.fromkeys(("mp", "msg"), "msgpack"),
    **dict.fromkeys(("ten", "tb"), "tenbin"),
    **dict.fromkeys(("pkl", "pickle", "pyd"), "pickle"),
    "cbor": "cbor",
    "npy": "npy",
    "npz": "npz",
    "pth": "torch",
}


def kind_of(field: str) -> str:
    """Return how a field is decoded, going by its last extension other than `.gz`.

    >>> kind_of("words.txt.gz"), kind_of("pdf")
    ('text', 'bytes')
    """
    return _KIND_OF.get(field.removesuffix(".gz").rpartition(".")[2], "bytes")
