"""Writing egs to the tables that wspecifiers name."""

from stoker.core.errors import FormatError
from stoker.formats.kaldi.cursor import placed
from stoker.formats.kaldi.egs.outline import Eg
from stoker.formats.kaldi.writing import TableWriter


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
        if self.verbatim:
            self.verbatim.write(b"".join([key, b" ", *pieces]))
        else:
            self.write_object(key, [b"".join(pieces)])
