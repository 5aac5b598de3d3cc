"""Writing records of any type to the tables that wspecifiers name, without NumPy."""

import io
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from stoker.core.errors import FormatError, StokerError
from stoker.formats.kaldi.cursor import widen_pipe
from stoker.formats.kaldi.reading import read_script
from stoker.formats.kaldi.specifiers import (
    Place,
    command_refusal,
    decode_name,
    encode_name,
    parse_wspecifier,
    parse_wxfilename,
)
from stoker.io.output import NamedOutput, Outputs

_ALL_BUFFERS_BYTES, _MOST_BUFFER_BYTES = 1 << 24, 1 << 20


class TableOutputs(ExitStack):
    """Opens files, commands and standard output. The files appear last, once all else has gone well.

    The `count` that will be opened share a bounded amount of buffers.
    """

    def __init__(self, count: int = 1) -> None:
        super().__init__()
        self._buffer_bytes = min(_ALL_BUFFERS_BYTES // max(count, 1), _MOST_BUFFER_BYTES)
        self._files = self.enter_context(Outputs())
        self._standard: io.BufferedWriter | None = None

    def open(self, place: Place) -> io.BufferedWriter:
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


class TableWriter:
    """Writes objects that are already encoded to one table. Those that the flag `p` leaves out are `skipped`.

    A command that the list of `scp:LIST` names is run only with `allow_commands`.
    """

    def __init__(
        self,
        wspecifier: str,
        outputs: TableOutputs,
        *,
        allow_commands: bool = False,
        skipped: Counter[str] | None = None,
    ) -> None:
        self.specifier = table = parse_wspecifier(str(wspecifier))
        self.skipped: Counter[str] = Counter() if skipped is None else skipped
        self._streams = [outputs.open(place) for place in table.places]
        self._archive, self._script, *_ = *self._streams, None, None
        # The archive, if finished binary records may be written straight to it.
        self.verbatim = None if self._script or table.text or table.flush else self._archive
        self._written_bytes, self._places = 0, dict[bytes, str]()
        if table.archive is not None:
            return
        for line, key, place in read_script(table.script or ""):
            name = self._places[key] = decode_name(place)
            if name.startswith("|") and not allow_commands:
                raise FormatError(command_refusal(name), file=table.script, line=line, key=decode_name(key))

    def write_object(self, key: bytes, pieces: Sequence[bytes | memoryview]) -> None:
        if self._archive is None:
            self._write_apart(key, pieces)
            return
        size = sum(map(self._archive.write, [key + b" ", *pieces]))
        if self._script:
            offset = self._written_bytes + len(key) + 1
            self._script.write(b"%s %s:%d\n" % (key, encode_name(self.specifier.archive or ""), offset))
            self._written_bytes += size
        if self.specifier.flush:
            self.flush()

    def flush(self) -> None:
        for stream in self._streams:
            stream.flush()

    def _write_apart(self, key: bytes, pieces: Sequence[bytes | memoryview]) -> None:
        if key in self._places:
            with TableOutputs() as outputs:
                outputs.open(parse_wxfilename(self._places[key])).writelines(pieces)
        elif self.specifier.permissive:
            self.skipped[f"not listed in {self.specifier.script}"] += 1
        else:
            raise StokerError(
                f"{self.specifier.script} has no line for the key {decode_name(key)!r}; "
                "add one, or skip such records with 'scp,p:'"
            )
