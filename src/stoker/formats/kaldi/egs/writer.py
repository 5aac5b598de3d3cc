"""Writing egs to the tables that wspecifiers name."""

import io
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from stoker.core.errors import StokerError
from stoker.formats.kaldi.cursor import widen_pipe
from stoker.formats.kaldi.egs.outline import Eg, Payload
from stoker.formats.kaldi.reading import read_script
from stoker.formats.kaldi.specifiers import (
    WriteSpecifier,
    decode_name,
    encode_name,
    parse_wspecifier,
    parse_wxfilename,
)
from stoker.io.output import NamedOutput, Outputs

_ALL_BUFFERS_BYTES, _MOST_BUFFER_BYTES = 1 << 24, 1 << 20
_MOST_JOINED_BYTES = 1 << 16


class _Streams(ExitStack):
    """Opens files, commands and standard output. The files appear last, once all else has gone well."""

    def __init__(self, buffer_bytes: int = _MOST_BUFFER_BYTES) -> None:
        super().__init__()
        self._buffer_bytes = buffer_bytes
        self._files = self.enter_context(Outputs())
        self._standard: io.BufferedWriter | None = None

    def open(self, name: str) -> io.BufferedWriter:
        place = parse_wxfilename(name)
        if place.kind == "file":
            return self._files.open(place.target, buffer_bytes=self._buffer_bytes)
        if place.kind == "command":
            from stoker.io.pipes import write_command

            stream = self.enter_context(write_command(place.target, buffer_bytes=self._buffer_bytes))
        else:
            stream = self._standard = self._standard or self.enter_context(self._open_standard())
        widen_pipe(stream.fileno())
        return stream

    @contextmanager
    def _open_standard(self) -> Iterator[io.BufferedWriter]:
        sys.stdout.flush()
        with NamedOutput(1, "w", "standard output") as raw:
            stream: io.BufferedWriter = io.BufferedWriter(raw, self._buffer_bytes)
            yield stream
            stream.flush()


class EgsWriter:
    """Writes egs to one table. Get one from `open_writers`."""

    def __init__(self, specifier: WriteSpecifier, streams: _Streams, skipped: Counter[str]) -> None:
        self._specifier, self._skipped = specifier, skipped
        self._archive = self._script = None
        self._written_bytes = 0
        if specifier.archive is None:
            self._places = {key: decode_name(name) for _, key, name in read_script(specifier.script or "")}
        else:
            self._archive = streams.open(specifier.archive)
            self._script = None if specifier.script is None else streams.open(specifier.script)
        if specifier.text:
            from stoker.formats.kaldi.egs.text import print_eg

            self._print = print_eg

    @property
    def verbatim(self) -> io.BufferedWriter | None:
        """The archive, if finished binary records may be written straight to it."""
        return None if self._script or self._specifier.text or self._specifier.flush else self._archive

    def write(self, key: bytes, eg: Eg) -> None:
        outline, payloads = eg
        parts = self._print(outline, payloads) if self._specifier.text else outline.fill(payloads)
        if self._archive is None:
            self._write_apart(key, parts)
            return
        if len(payloads[0]) < _MOST_JOINED_BYTES:
            size = self._archive.write(b"".join([key, b" ", *parts]))
        else:  # Copying a minibatch costs more than the extra calls.
            size = sum(map(self._archive.write, [key + b" ", *parts]))
        if self._script:
            offset = self._written_bytes + len(key) + 1
            self._script.write(b"%s %s:%d\n" % (key, encode_name(self._specifier.archive or ""), offset))
            self._written_bytes += size
        if self._specifier.flush:
            for stream in filter(None, (self._archive, self._script)):
                stream.flush()

    def _write_apart(self, key: bytes, parts: list[Payload]) -> None:
        if key in self._places:
            with _Streams() as streams:
                streams.open(self._places[key]).writelines(parts)
        elif self._specifier.permissive:
            self._skipped[f"not listed in {self._specifier.script}"] += 1
        else:
            raise StokerError(
                f"{self._specifier.script} has no line for the key {decode_name(key)!r}; "
                "add one, or skip such egs with 'scp,p:'"
            )


@contextmanager
def open_writers(
    wspecifiers: Sequence[str], skipped: Counter[str] | None = None
) -> Iterator[list[EgsWriter]]:
    """Give a writer for each wspecifier. Files appear together, and only if the block and all pipes succeed.

    Egs that the flag `p` leaves out are counted in `skipped`.
    """
    specifiers = [parse_wspecifier(str(text)) for text in wspecifiers]
    skipped = Counter() if skipped is None else skipped
    with _Streams(min(_ALL_BUFFERS_BYTES // max(len(specifiers), 1), _MOST_BUFFER_BYTES)) as streams:
        yield [EgsWriter(specifier, streams, skipped) for specifier in specifiers]
