"""Writing egs to the tables that wspecifiers name."""

from stoker.core.errors import FormatError
from stoker.formats.kaldi.cursor import placed
from stoker.formats.kaldi.egs.outline import Eg
from stoker.formats.kaldi.writing import TableWriter

_MOST_JOINED_BYTES = 1 << 16  # Copying a minibatch costs more than a call for each of its pieces.


class EgsWriter(TableWriter):
    """`origin` is the table that the egs come from, which is to blame if one cannot be printed."""

    origin: str | None = None

    def write(self, key: bytes, eg: Eg) -> None:
        outline, payloads = eg
        if self.specifier.text:
            from stoker.formats.kaldi.egs.text import print_eg

            try:
                pieces = print_eg(outline, payloads)
            except FormatError as error:
                raise placed(error, key, self.origin) from None
        else:
            pieces = outline.fill(payloads)
        if len(payloads[0]) >= _MOST_JOINED_BYTES:
            self.write_object(key, pieces)
        elif self.verbatim:
            self.verbatim.write(b"".join([key, b" ", *pieces]))
        else:
            self.write_object(key, [b"".join(pieces)])
