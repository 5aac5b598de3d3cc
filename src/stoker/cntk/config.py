"""`from_config`: the `reader` block of a BrainScript config."""

import logging
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from stoker.cntk import brainscript, images, members
from stoker.cntk.bundle import Bundle, bundle, open_deserializer
from stoker.cntk.custom import Types, custom_source
from stoker.cntk.members import BundleMember
from stoker.cntk.options import OptionError, Options
from stoker.cntk.source import DEFAULT_RANDOMIZATION_WINDOW_IN_CHUNKS, MinibatchSource
from stoker.cntk.sweeps import FileSweeps, SourceSettings
from stoker.io.lines import read_text
from stoker.source.base import Source

log = logging.getLogger("stoker")

_MOST_TRUNCATION = 4096  # Each piece is padded to it, so short sequences take memory by its square.
_MOST_SLOTS = 1 << 16
_READER = (
    "randomize", "randomizationSeed", "randomizationWindow", "sampleBasedRandomizationWindow", "frameMode",
    "truncated", "truncationLength", "maxErrors", "precision", "useNumericSequenceKeys", "verbosity",
    "traceLevel", "multiThreadedDeserialization", "cacheIndex", "hashSequenceKeys", "keepDataInMemory",
    "module", "prefetch", "numCPUThreads", "miniBatchMode", "nbruttsineachrecurrentiter",
    "useMersenneTwisterRand", "minimizeReaderMemoryFootprint",
)  # fmt: skip
_TEXT, _BINARY, _IMAGE = "CNTKTextFormatReader", "CNTKBinaryReader", "ImageReader"
_SPEECH = ("HTKMLFReader", "HTKDeserializers")
_METHODS = ("blockRandomize", "rollingWindow", "none")
_LEVELS = (logging.WARNING, logging.INFO, logging.DEBUG)


def from_config(
    path: str | os.PathLike[str], section: str | None = None, *, types: Types | None = None, **variables: Any
) -> MinibatchSource:
    """Return a source, which never ends, for the `reader` block of a CNTK config.

    `section` names the top-level block that holds the reader, if there are several. `variables` override
    top-level names, as CNTK's command line does. `types` maps further values of `type` to your own sources
    and transforms, or to functions that make them from the block's options.
    """
    reader = find_reader(Path(path), section, variables)
    kind, settings = _kind_and_settings(reader, types or {})
    source = MinibatchSource.__new__(MinibatchSource)
    source._start(lambda: FileSweeps(_bundle(reader, kind, types or {}, settings), settings), settings)
    return source


class Opened(NamedTuple):
    """The data of a config as a native source, and how the config reads it."""

    source: Source
    frame_mode: bool
    truncation_length: int  # 0 unless it is truncated to a stated length.
    randomize: bool


def open_config(
    path: str | os.PathLike[str], section: str | None = None, variables: Mapping[str, Any] | None = None
) -> Opened:
    reader = find_reader(Path(path), section, variables or {})
    kind, settings = _kind_and_settings(reader, {})
    joined = _bundle(reader, kind, {}, settings)
    source = members.renamed(joined.source, {name: name for name in joined.forms})
    return Opened(source, settings.frame_mode, settings.truncation_length, settings.randomize)


def _kind_and_settings(reader: Options, types: Types) -> tuple[str, SourceSettings]:
    """Return the older `readerType`, or "" if the reader lists deserializers, and its settings."""
    if "verbosity" in reader:
        log.setLevel(_LEVELS[min(reader.integer("verbosity"), 2)])
    kind = ""
    if not reader.owns("deserializers") and "readerType" in reader:
        kind = reader.choice("readerType", (_TEXT, _BINARY, _IMAGE, *_SPEECH, *types))
    return kind, _settings(reader, kind)


def _bundle(reader: Options, kind: str, types: Types, settings: SourceSettings) -> Bundle:
    opened = list(_members(reader, kind, types))
    if not opened:
        raise reader.error("the reader has no streams")
    joined = bundle(opened, reader, types, frame_mode=settings.frame_mode)
    log.info("%s, line %s: %r", reader.file, reader.line, joined.source)
    return joined


def find_reader(path: Path, section: str | None, variables: Mapping[str, Any]) -> Options:
    """Return the `reader` block of a config file."""
    text = read_text(path, 4 * brainscript.MOST_CHARACTERS + 4)
    top = brainscript.parse(text, str(path), {"ConfigDir": path.absolute().parent, **variables})
    top.check_syntax()
    if section is None and top.owns("reader"):
        return top.block("reader")
    holders = {block.name: block for block in top.children() if block.owns("reader")}
    if section is None and len(holders) == 1:
        [section] = holders
    if section is None or not top.owns(section):
        if not holders:
            raise OptionError("there is no reader block" + f" in {section!r}" * bool(section), file=top.file)
        problem = "there are several readers" if section is None else f"there is no block {section!r}"
        raise OptionError(f"{problem}; name one of the sections {', '.join(holders)}", file=top.file)
    holder = top.block(section)
    holder.check_syntax()
    return holder.block("reader")


def _settings(reader: Options, kind: str) -> SourceSettings:
    reader.check_syntax()
    truncated = reader.flag("truncated")
    frame_mode = reader.flag("frameMode", kind in _SPEECH)
    if frame_mode and truncated:
        raise reader.error("truncated needs frameMode = false", "truncated")
    length = slots = 0
    if truncated and kind in _SPEECH and not reader.integer("truncationLength", 0):
        slots = next(
            iter(reader.integers("nbruttsineachrecurrentiter", 1, least=1, most=_MOST_SLOTS)), 1
        )  # One for each epoch.
    elif truncated:
        length = reader.integer("truncationLength", least=1, most=_MOST_TRUNCATION)

    word, window = reader.text("randomize", "auto").lower(), None
    if kind in _SPEECH and word.isdecimal():
        word, window = "auto", reader.integer("randomize")
    elif "randomizationWindow" in reader:
        window = reader.integer("randomizationWindow")
    randomize = word != "none" and window != 0 and (word == "auto" or reader.flag("randomize"))
    if kind in _SPEECH and reader.choice("readMethod", _METHODS, "blockRandomize") == "none":
        randomize = False
    in_samples = reader.flag("sampleBasedRandomizationWindow", kind not in (_TEXT, _BINARY))
    blocks = [] if kind else reader.blocks("deserializers")
    has_text = any(block.text("type", "").lower() == "cntktextformatdeserializer" for block in blocks)
    if window is None and (has_text or not in_samples):
        window, in_samples = int(DEFAULT_RANDOMIZATION_WINDOW_IN_CHUNKS), False
    return SourceSettings(
        randomize=randomize,
        seed=reader.integer("randomizationSeed", 0),
        window=window,
        window_in_samples=in_samples,
        frame_mode=frame_mode,
        truncation_length=length,
        slots=slots,
        max_errors=reader.integer("maxErrors", 0),
    )


def _members(reader: Options, kind: str, types: Types) -> Iterator[BundleMember]:
    """Open the deserializers of a reader, or what an older `readerType` stands for."""
    older = (*_READER, "readerType")
    if not kind:
        reader.expect(older, ("deserializers",), members.CTF, images.IMAGES)
        for block in reader.blocks("deserializers"):
            yield from open_deserializer(block, types)
    elif kind in types:
        yield from custom_source(types[kind], reader)
    elif kind in (_TEXT, _BINARY):
        reader.expect(older, members.CTF, ("input",))
        yield from members.text_format(reader) if kind == _TEXT else members.binary_format(reader)
    elif kind == _IMAGE:
        yield _image_reader(reader, older)
    else:
        blocks = reader.children()
        features = [block for block in blocks if block.owns("scpFile")]
        labels = [block for block in blocks if block.owns("mlfFile") or block.owns("mlfFileList")]
        labels = [block for block in labels if not block.owns("scpFile")]
        reader.expect(
            older,
            ("readMethod", "pageFilePath"),
            members.HTK,
            members.MLF,
            [block.name for block in features + labels],
        )
        yield from map(members.htk_features, features)
        yield from map(members.htk_labels, labels)


def _image_reader(reader: Options, known: tuple[str, ...]) -> BundleMember:
    blocks = reader.children()
    pictures, labels = ([block for block in blocks if block.owns(name)] for name in ("width", "labelDim"))
    reader.expect(known, images.IMAGES, [block.name for block in pictures + labels])
    if len(pictures) != 1 or len(labels) > 1:
        raise reader.error("ImageReader needs one block with width, and at most one with labelDim")
    [picture] = pictures
    picture.expect(("mbFormat",), members.INPUT, *images.TRANSFORMS.values())
    for label in labels:
        label.expect(images.LABELS, members.INPUT)
    kinds = ["Crop", "Scale", "Color", "Intensity", "Mean"]
    if picture.choice("mbFormat", ("nchw", "nhwc", "cudnn", "legacy"), "nchw") in ("nchw", "cudnn"):
        kinds.append("Transpose")
    part = images.image_part(reader, picture, labels, [(kind, picture) for kind in kinds], base64=False)
    return replace(part, dense=[label.name for label in labels])
