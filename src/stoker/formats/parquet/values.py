"""From Arrow arrays to what streams are made of: a number, or a run of bytes, for each row."""

import base64
import json
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from stoker.core.arrays import Array, Bytes, Ints, offsets_of
from stoker.core.strings import Strings

Kind = Literal["number", "text", "bytes", "audio", "image", "array", "object"]

_BYTES_KEY = "\0bytes"


class UnevenError(Exception):
    """Lists cannot be arrays, since they hold nulls or differ in their inner lengths."""


class RowValues(NamedTuple):
    """The bytes of each row, end to end. A `missing` row has none, but may have a path."""

    data: Bytes
    bounds: Ints
    missing: Array
    paths: Strings | None = None
    form: tuple[Any, ...] | None = None  # Of arrays: the shape of a frame, and the rate.


def plain(array: Any) -> Any:
    """Return an array without its extension type or dictionary."""
    array = array.storage if isinstance(array, pa.ExtensionArray) else array
    return array.dictionary_decode() if types.is_dictionary(array.type) else array


def plain_type(given: Any) -> Any:
    given = getattr(given, "storage_type", given)
    return given.value_type if types.is_dictionary(given) else given


def _is_list(given: Any) -> bool:
    return bool(types.is_list(given) or types.is_large_list(given) or types.is_fixed_size_list(given))


def _is_number(given: Any) -> bool:
    return bool(types.is_integer(given) or types.is_floating(given) or types.is_boolean(given))


def _is_bytes(given: Any) -> bool:
    return given in (pa.binary(), pa.large_binary(), pa.binary_view()) or types.is_fixed_size_binary(given)


def _members(given: Any) -> set[str]:
    return {field.name for field in given} if types.is_struct(given) else set()


def innermost(given: Any) -> Any:
    """Return the type of the numbers in nested lists, or in the `array` of decoded audio."""
    given = plain_type(given.field("array").type if "array" in _members(given) else given)
    while _is_list(given):
        given = plain_type(given.value_type)
    return given


def kind_of(given: Any, feature: dict[str, Any]) -> Kind:
    """Return what a column of this type, with this note of Hugging Face datasets, holds."""
    is_file = _members(given) - {"path", "sampling_rate"} == {"bytes"}
    if is_file or _is_bytes(given):
        noted = feature.get("_type")
        return "audio" if noted == "Audio" else "image" if noted == "Image" else "bytes"
    if given in (pa.string(), pa.large_string(), pa.string_view()):
        return "text"
    if _is_number(given):
        return "number"
    is_decoded_audio = _members(given) - {"path"} == {"array", "sampling_rate"}
    return "array" if (_is_list(given) or is_decoded_audio) and _is_number(innermost(given)) else "object"


def values_of(array: Any, kind: Kind) -> RowValues:
    """Return the rows of an array. Where Arrow holds them in this way already, nothing is copied."""
    missing = array.is_null().to_numpy(zero_copy_only=False)
    if kind == "number":
        filled = array.fill_null(pa.scalar(0).cast(array.type)) if array.null_count else array
        numbers = filled.to_numpy(zero_copy_only=False)
        return RowValues(numbers.view(np.uint8), np.arange(len(array) + 1) * numbers.itemsize, missing)
    if kind == "array":
        return _arrays(array, missing)
    if kind == "object":
        texts = [json.dumps(value, default=_as_json).encode() for value in array.to_pylist()]
        return RowValues(*Strings.of_bytes(texts).pack(), np.zeros(len(array), bool))
    if not types.is_struct(array.type):
        return RowValues(*_bytes(array), missing)
    members = dict(zip((field.name for field in array.type), array.flatten(), strict=True))
    missing = members["bytes"].is_null().to_numpy(zero_copy_only=False)
    paths, bounds = _bytes(members.get("path", pa.nulls(len(array))).filter(missing))
    return RowValues(*_bytes(members["bytes"]), missing, Strings.packed(paths.copy(), bounds))


def _bytes(array: Any) -> tuple[Bytes, Ints]:
    array = array.cast(pa.large_binary())
    _, offsets, data = array.buffers()
    if data is None or not len(array):
        return np.zeros(0, np.uint8), np.zeros(len(array) + 1, np.int64)
    bounds = np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset)
    return np.frombuffer(data, np.uint8)[bounds[0] : bounds[-1]], bounds - bounds[0]


def _arrays(array: Any, missing: Array) -> RowValues:
    rate = None
    if types.is_struct(array.type):
        rates = pc.unique(pc.struct_field(array, "sampling_rate").drop_null()).to_pylist()
        if len(rates) > 1:
            raise UnevenError
        rate, array = next(iter(rates), None), pc.struct_field(array, "array")
    counts, shape = pc.list_value_length(array).fill_null(0).to_numpy().astype(np.int64), []
    while _is_list((array := plain(array.flatten())).type) and not array.null_count:
        lengths = pc.unique(pc.list_value_length(array)).to_pylist()
        if len(lengths) > 1 or lengths == [0]:
            raise UnevenError
        shape += lengths
    if array.null_count:
        raise UnevenError
    numbers = array.to_numpy(zero_copy_only=False)
    bounds = offsets_of(counts) * (numbers.nbytes // max(counts.sum(), 1))
    return RowValues(numbers.view(np.uint8), bounds, missing, form=(shape, rate) if len(numbers) else None)


def _as_json(value: Any) -> Any:
    return {_BYTES_KEY: base64.b64encode(value).decode()} if isinstance(value, bytes) else str(value)


def object_of(data: bytes) -> Any:
    """Return the value that `values_of` has turned into JSON."""
    return json.loads(data, object_hook=lambda x: base64.b64decode(x[_BYTES_KEY]) if _BYTES_KEY in x else x)
