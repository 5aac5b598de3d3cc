"""CNTK's deserializers. Each is a dict of the options that a config would give it."""

from collections.abc import Mapping, Sequence
from typing import Any

from stoker.cntk import transforms as xforms
from stoker.cntk.options import Default
from stoker.io.files import PathLike

Streams = Mapping[str, Mapping[str, Any]]

_ANY_LENGTH = Default(65535)


class Record(dict[str, Any]):
    """A dict whose items are also attributes."""

    def __init__(self, *args: Any, **items: Any) -> None:
        super().__init__(*args, **items)
        self.__dict__ = self  # So that a stream called "values" or "keys" is reached too.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (list(dict.items(self)),)


StreamDefs = Record


def StreamDef(
    field: str | None = None,
    shape: int | Sequence[int] | None = None,
    is_sparse: bool = False,
    transforms: Sequence[Any] | None = None,
    context: tuple[int, int] | None = None,
    scp: PathLike | None = None,
    mlf: PathLike | Sequence[PathLike] | None = None,
    broadcast: bool | None = None,
    defines_mb_size: bool = False,
    max_sequence_length: int = _ANY_LENGTH,
) -> Record:
    """Describe one stream of a deserializer. `field` is its name in the file.

    Sequences longer than `max_sequence_length` are dropped only if it is given.
    """
    optional = {
        "dim": shape,
        "transforms": transforms,
        "context": context,
        "scp": scp,
        "mlf": mlf,
        "broadcast": broadcast,
    }
    return Record(
        {name: value for name, value in optional.items() if value is not None},
        stream_alias=field,
        is_sparse=is_sparse or mlf is not None,
        defines_mb_size=bool(defines_mb_size),
        max_sequence_length=max_sequence_length,
    )


class _Deserializer(dict[str, Any]):
    _type: str

    def __init__(self, streams: Streams | None, **options: Any) -> None:
        super().__init__(type=self._type, input={}, **options)
        streams = streams or {}
        for name in streams:
            self._add(name, streams[name])

    def _add(self, name: str, stream: Mapping[str, Any]) -> None:
        options = self._options(name, stream)
        if stream.get("defines_mb_size"):
            options["definesMBSize"] = True
        if not isinstance(longest := stream.get("max_sequence_length", _ANY_LENGTH), Default):
            options["maxSequenceLength"] = longest
        self["input"][name] = options

    def _options(self, name: str, stream: Mapping[str, Any]) -> dict[str, Any]:
        """Return the block of one stream."""
        return {"alias": self._needed(name, stream, "stream_alias", "field")}

    def _needed(self, name: str, stream: Mapping[str, Any], key: str, argument: str) -> Any:
        if stream.get(key) is None:
            raise ValueError(f"{type(self).__name__}: the StreamDef of {name!r} needs {argument}=")
        return stream[key]

    def _refuse_field(self, name: str, stream: Mapping[str, Any]) -> None:
        if stream.get("stream_alias") is not None:
            raise ValueError(f"{type(self).__name__}: these files have no fields, but {name!r} names one")


class CTFDeserializer(_Deserializer):
    """Streams of a file in CNTK's text format."""

    _type = "CNTKTextFormatDeserializer"

    def __init__(self, filename: PathLike, streams: Streams | None = None) -> None:
        super().__init__(streams, file=filename)

    def _options(self, name: str, stream: Mapping[str, Any]) -> dict[str, Any]:
        return super()._options(name, stream) | {
            "dim": self._needed(name, stream, "dim", "shape"),
            "format": "sparse" if stream.get("is_sparse") else "dense",
        }

    def map_input(self, name: str, dim: int, format: str = "dense", alias: str | None = None) -> None:
        """Add a stream, in the older spelling."""
        if format not in ("dense", "sparse"):
            raise ValueError(f"{format=} must be 'dense' or 'sparse'")
        self._add(name, StreamDef(alias or name, dim, format == "sparse"))


class CBFDeserializer(_Deserializer):
    """All streams of a file in CNTK's binary format. `streams` only renames."""

    _type = "CNTKBinaryFormatDeserializer"

    def __init__(self, filename: PathLike, streams: Streams | None = None) -> None:
        super().__init__(streams, file=filename)

    def _options(self, name: str, stream: Mapping[str, Any]) -> dict[str, Any]:
        alias = {"alias": stream.get("stream_alias") or name}
        return alias | {"dim": stream["dim"]} if "dim" in stream else alias


class HTKFeatureDeserializer(_Deserializer):
    """HTK features, with an SCP file for each stream."""

    _type = "HTKFeatureDeserializer"

    def __init__(self, streams: Streams) -> None:
        if not streams:
            raise ValueError("HTKFeatureDeserializer needs at least one stream")
        super().__init__(streams)

    def _options(self, name: str, stream: Mapping[str, Any]) -> dict[str, Any]:
        self._refuse_field(name, stream)
        left, right = stream.get("context", (0, 0))
        return {
            "scpFile": self._needed(name, stream, "scp", "scp"),
            "dim": self._needed(name, stream, "dim", "shape"),
            "contextWindow": [left, right],
            "expandToUtterance": bool(stream.get("broadcast")),
        }


class HTKMLFDeserializer(_Deserializer):
    """One stream of frame labels from MLF files. `label_mapping_file` lists the states."""

    _type = "HTKMLFDeserializer"

    def __init__(self, label_mapping_file: PathLike, streams: Streams, phoneBoundaries: bool = False) -> None:
        if len(streams) != 1:
            raise ValueError(f"HTKMLFDeserializer takes exactly one stream, not {len(streams)}")
        super().__init__(streams)
        for options in self["input"].values():
            options.update(labelMappingFile=label_mapping_file, phoneBoundaries=bool(phoneBoundaries))

    def _options(self, name: str, stream: Mapping[str, Any]) -> dict[str, Any]:
        self._refuse_field(name, stream)
        files = self._needed(name, stream, "mlf", "mlf")
        return {"mlfFile": files, "dim": self._needed(name, stream, "dim", "shape")}


class ImageDeserializer(_Deserializer):
    """Images and labels from a map file with the columns `[key] path label`. Channels are B, G, R."""

    _type = "ImageDeserializer"
    crop, scale = staticmethod(xforms.crop), staticmethod(xforms.scale)
    mean, color = staticmethod(xforms.mean), staticmethod(xforms.color)

    def __init__(self, filename: PathLike, streams: Streams | None = None) -> None:
        super().__init__(streams, file=filename)
        if streams and not any("transforms" in options for options in self["input"].values()):
            raise ValueError(f"{type(self).__name__} needs a stream with field='image'")

    def _options(self, name: str, stream: Mapping[str, Any]) -> dict[str, Any]:
        field = stream.get("stream_alias")
        if field == "label":
            return {"labelDim": self._needed(name, stream, "dim", "shape")}
        if field != "image":
            raise ValueError(
                f"{type(self).__name__}: the field of {name!r} must be 'image' or 'label', not {field!r}"
            )
        return {"transforms": [*stream.get("transforms", ()), {"type": "Transpose"}]}

    def map_features(self, name: str, transforms: Sequence[Any] | None = None) -> None:
        """Add the image stream, in the older spelling."""
        self._add(name, StreamDef("image", transforms=transforms))

    def map_labels(self, name: str, num_classes: int) -> None:
        """Add the label stream, in the older spelling."""
        self._add(name, StreamDef("label", num_classes))

    def ignore_labels(self) -> None:
        """Have no label stream."""
        self["input"] = {name: block for name, block in self["input"].items() if "labelDim" not in block}


class Base64ImageDeserializer(ImageDeserializer):
    """Images and labels from a map file with the columns `[key] label base64`."""

    _type = "Base64ImageDeserializer"
