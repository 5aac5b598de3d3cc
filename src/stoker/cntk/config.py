"""`from_config`: the `reader` block of a BrainScript config."""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from stoker.cntk import brainscript, images, members, speech
from stoker.cntk.bundle import DESERIALIZER, DESERIALIZER_TYPES, Bundle, bundle, open_deserializer
from stoker.cntk.file_timeline import FileTimeline
from stoker.cntk.members import BundleMember, custom_source
from stoker.cntk.options import OptionBlock, OptionError
from stoker.cntk.source import DEFAULT_RANDOMIZATION_WINDOW_IN_CHUNKS, MinibatchSource
from stoker.cntk.timeline import SourceSettings
from stoker.io.lines import read_text
from stoker.source.base import Source

log = logging.getLogger("stoker")

_MOST_TRUNCATION = 4096  # Each piece is padded to it, so short sequences take memory by its square.
_MOST_SLOTS = 1 << 16
_MOST_BLOCKS, _MOST_DEPTH = 1000, 4  # Searched for readers. A block may hold itself, through a variable.
_READER = (
    "randomize", "randomizationSeed", "randomizationWindow", "sampleBasedRandomizationWindow", "truncated",
    "truncationLength", "useNumericSequenceKeys", "prefetch", "numCPUThreads", "miniBatchMode", "readerType",
    "nbruttsineachrecurrentiter", "useMersenneTwisterRand", "minimizeReaderMemoryFootprint", *DESERIALIZER,
)  # fmt: skip
_TEXT, _BINARY, _IMAGE, _KALDI = "CNTKTextFormatReader", "CNTKBinaryReader", "ImageReader", "Kaldi2Reader"
_SPEECH = ("HTKMLFReader", "HTKDeserializers", _KALDI)
_METHODS = ("blockRandomize", "rollingWindow", "none")
_LEVELS = (logging.WARNING, logging.INFO, logging.DEBUG)


def from_config(
    path: str | os.PathLike[str],
    section: str | None = None,
    *,
    types: Mapping[str, Any] | None = None,
    allow_commands: bool = False,
    **variables: Any,
) -> MinibatchSource:
    """Return a source, which never ends, for a reader block of a CNTK config.

    If there are several, `section` is the path of one, such as "train.cvReader", or of the block that holds
    the `reader`. `variables` override top-level names, as CNTK's command line does. `types` maps further
    values of `type` to your own sources and transforms, or to functions that make them from the block's
    options. `allow_commands` lets `Kaldi2Reader` run the pipes that its files name.
    """
    reader = ConfiguredReader(path, section, variables, types=types, allow_commands=allow_commands)
    return _ConfiguredSource(reader)


class _ConfiguredSource(MinibatchSource):
    def __init__(self, reader: "ConfiguredReader") -> None:
        self._start(lambda: FileTimeline(reader.bundle(), reader.settings), reader.settings)


class ConfiguredReader:
    """One reader block. `kind` is its older `readerType`, or "" if it lists deserializers."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        section: str | None = None,
        variables: Mapping[str, Any] | None = None,
        *,
        types: Mapping[str, Any] | None = None,
        allow_commands: bool = False,
    ) -> None:
        text = read_text(path, 4 * brainscript.MOST_CHARACTERS + 4)
        variables = {"ConfigDir": Path(path).absolute().parent, **(variables or {})}
        top = brainscript.parse(text, str(path), variables, types)
        self._allow_commands = allow_commands
        self._block = reader = _find_reader(top, section)
        if "verbosity" in reader:
            log.setLevel(_LEVELS[min(reader.integer("verbosity"), 2)])
        self.kind = ""
        if not reader.owns("deserializers") and "readerType" in reader:
            self.kind = reader.choice("readerType", (_TEXT, _BINARY, _IMAGE, *_SPEECH, *reader.types))
        self.settings = _settings(reader, self.kind)

    def source(self) -> Source:
        """Return the data as a native source."""
        joined = self.bundle()
        return members.renamed(joined.source, {name: name for name in joined.forms}, reads=self._block.file)

    def bundle(self) -> Bundle:
        reader = self._block
        if not (opened := self._members()):
            raise reader.error("the reader has no streams")
        joined = bundle(opened, reader, frame_mode=self.settings.frame_mode)
        log.info("%s, line %s: %r", reader.file, reader.line, joined.source)
        return joined

    def _members(self) -> list[BundleMember]:
        """Open the deserializers, or what an older `readerType` stands for."""
        reader, kind = self._block, self.kind
        if not kind:
            reader.expect(_READER, ["deserializers"], *(each.options for each in DESERIALIZER_TYPES.values()))
            blocks = reader.blocks("deserializers")
            return [member for block in blocks for member in open_deserializer(block)]
        if kind in reader.types:
            return [custom_source(kind, reader)]
        if kind in (_TEXT, _BINARY):
            reader.expect(_READER, members.CTF, members.FIELD)
            return [members.text_format(reader) if kind == _TEXT else members.binary_format(reader)]
        if kind == _IMAGE:
            return [_image_reader(reader)]
        blocks = reader.children()
        features = [block for block in blocks if block.owns("scpFile")]
        labels = [b for b in blocks if not b.owns("scpFile") and (b.owns("mlfFile") or b.owns("mlfFileList"))]
        streams = [block.name for block in features + labels]
        known = speech.KALDI if kind == _KALDI else speech.HTK
        reader.expect(_READER, ["readMethod", "pageFilePath"], known, speech.MLF, streams)
        if kind != _KALDI:
            return [*map(speech.htk_features, features), *map(speech.htk_labels, labels)]
        opened = [speech.kaldi_features(block, self._allow_commands) for block in features]
        return opened + [speech.kaldi_labels(block, self._allow_commands) for block in labels]


def _find_reader(top: OptionBlock, section: str | None) -> OptionBlock:
    top.check_syntax()
    if section is None and top.owns("reader"):
        return top.block("reader")
    readers = dict(_readers_in(top))
    wanted = "reader" if section is None else re.sub("[/:]", ".", section.lower())
    paths = (
        [path for path in readers if path.lower() == f"{wanted}.reader"]
        or [path for path in readers if path.lower() == wanted]
        or [path for path in readers if path.lower().endswith(f".{wanted}")]
    )
    if not paths and section is not None and top.owns(section):  # It has the reader of the top level.
        return top.block(section).block("reader")
    if section is None:
        paths = paths or list(readers)
    paths = [path for path in paths if path.count(".") == paths[0].count(".")]  # The outermost.
    if len(paths) != 1:
        missing = f"there is no reader {section!r}" if section else "there is no reader"
        advice = f"; name one of {', '.join(paths or readers)}" if readers else ""
        raise OptionError(("there are several readers" if paths else missing) + advice, file=top.file)
    holder, name = readers[paths[0]]
    holder.check_syntax()
    return holder.block(name)


def _readers_in(top: OptionBlock) -> Iterator[tuple[str, tuple[OptionBlock, str]]]:
    """Yield the path of each reader, with the block that holds it and its name there."""
    queue = [("", top)]
    for path, holder in queue:
        for name in holder:
            if name.lower() in ("reader", "cvreader"):
                yield path + name, (holder, name)
        for block in holder.children():
            if block.owns("readerType") or block.owns("deserializers"):
                yield path + block.name, (holder, block.name)
            if path.count(".") < _MOST_DEPTH and len(queue) < _MOST_BLOCKS:
                queue.append((f"{path}{block.name}.", block))


def _settings(reader: OptionBlock, kind: str) -> SourceSettings:
    reader.check_syntax()
    truncated = reader.flag("truncated")
    frame_mode = reader.flag("frameMode", kind in _SPEECH)
    if frame_mode and truncated:
        raise reader.error("truncated needs frameMode = false", "truncated")
    length = slots = 0
    if truncated and kind in _SPEECH and not reader.integer("truncationLength", 0):
        each_epoch = reader.integers("nbruttsineachrecurrentiter", 1, least=1, most=_MOST_SLOTS)
        slots = next(iter(each_epoch), 1)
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


def _image_reader(reader: OptionBlock) -> BundleMember:
    blocks = reader.children()
    pictures, labels = ([block for block in blocks if block.owns(name)] for name in ("width", "labelDim"))
    reader.expect(_READER, images.IMAGES, [block.name for block in pictures + labels])
    if len(pictures) != 1 or len(labels) > 1:
        raise reader.error("ImageReader needs one block with width, and at most one with labelDim")
    [picture] = pictures
    picture.expect(("mbFormat",), members.INPUT, *(options for _, options in images.TRANSFORMS.values()))
    for label in labels:
        label.expect(images.LABELS, members.INPUT)
    kinds = ["Crop", "Scale", "Color", "Intensity", "Mean"]
    if picture.choice("mbFormat", ("nchw", "nhwc", "cudnn", "legacy"), "nchw") in ("nchw", "cudnn"):
        kinds.append("Transpose")
    member = images.image_member(reader, picture, labels, [(kind, picture) for kind in kinds])
    return replace(member, dense=[label.name for label in labels])
