"""`Tokenize`: from text to token numbers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from stoker.core.arrays import Hashes, Ints, first_true
from stoker.core.errors import ChangedFileError, FormatError, StokerError
from stoker.core.progress import progress
from stoker.core.stream import Stream
from stoker.core.strings import Strings
from stoker.source.column import Column, Computed, Memo, RecordError
from stoker.source.transform import Scope, Transform
from stoker.source.values import as_array

_TEXTS_AT_ONCE = 4096


class Tokenize(Transform):
    """Text as int64 tokens, by a function of the text alone, such as SentencePiece's `encode`.

    The function runs over all texts beforehand, so that packers and filters can count tokens. Only the
    counts are kept, so it must give the same tokens whenever it gets the same text.

    >>> from stoker import from_arrays
    >>> from_arrays(text=["abba"]).transform(text=Tokenize(lambda text: list(text.encode())))[0]
    {'text': array([97, 98, 98, 97])}
    """

    random = False

    def __init__(self, function: Callable[[str], Any]) -> None:
        if not callable(function):
            raise TypeError(f"expected a function of text, such as sp.encode; got {function!r:.60}")
        self._function = function
        self._last: tuple[Column, Ints] | None = None
        # The sorted hashes of texts, and their lengths. They spare a mix from tokenizing in every epoch.
        self._known: tuple[Hashes, Ints] = np.zeros(0, np.uint64), np.zeros(0, np.int64)

    def wrap(self, column: Column, scope: Scope) -> Column:
        # A column with nulls stays an object stream once they are gone.
        if column.stream.kind not in ("text", "object"):
            raise ValueError(f"Tokenize needs text, but stream {scope.name!r} is {column.stream}")
        if (last := self._last) is None or last[0] is not column:
            last = self._last = column, self._lengths(column, scope)
        return _Tokens(column, self._function, last[1])

    def _lengths(self, column: Column, scope: Scope) -> Ints:
        table, (known, known_lengths) = scope.table, self._known
        hashes, lengths = np.zeros(len(table), np.uint64), np.zeros(len(table), np.int64)
        readable = np.delete(np.arange(len(table)), np.array(list(table.faults), np.int64))
        with progress("Tokenizing", len(readable)) as advance:
            for first in range(0, len(readable), _TEXTS_AT_ONCE):
                records = readable[first : first + _TEXTS_AT_ONCE]
                texts = _texts(column, records)
                if (i := first_true(np.array([not isinstance(text, str) for text in texts]))) is not None:
                    raise StokerError(
                        f"Tokenize needs text, but {scope.name!r} of record {table.ids[records[i]]!r} is "
                        f"{texts[i]!r:.60}. Leave such records out with filter(where=...)."
                    )
                hashes[records] = own = Strings.of(texts).hashes(np.uint64(0))
                places = np.searchsorted(known, own)
                found = places < np.searchsorted(known, own, "right")
                lengths[records[found]] = known_lengths[places[found]]
                for i in np.flatnonzero(~found).tolist():
                    tokenize = partial(_tokens, self._function, texts[i])
                    lengths[records[i]] = len(table.naming(scope.name, int(records[i]), tokenize))
                advance(len(records))
        distinct, firsts = np.unique(hashes, return_index=True)
        if len(distinct) >= len(known):
            self._known = distinct, lengths[firsts]
        return lengths


def _texts(column: Column, records: Ints) -> list[str]:
    """Return the texts. An unreadable one counts as empty here, and raises when a batch needs it."""
    try:
        return column.load(records, Memo())
    except ChangedFileError:
        raise
    except FormatError:
        if len(records) == 1:
            return [""]
        return [text for half in np.array_split(records, 2) for text in _texts(column, half)]


def _tokens(function: Callable[[str], Any], text: str) -> Ints:
    result = function(text)
    tokens = as_array(result)
    is_list = isinstance(tokens, np.ndarray) and tokens.ndim == 1
    if not is_list or (tokens.size and tokens.dtype.kind not in "iu"):
        raise TypeError(
            f"the function of Tokenize must return a list of whole numbers, but returned {result!r:.60}. "
            "For a Hugging Face tokenizer, pass tokenizer.encode."
        )
    return np.asarray(tokens, np.int64)


class _Tokens(Computed):
    lengths: Ints

    def __init__(self, base: Column, function: Callable[[str], Any], lengths: Ints) -> None:
        self.base, self.function, self.lengths = base, function, lengths
        self.stream, self.light = Stream.of_arrays((), np.int64), base.light

    def load(self, records: Ints, memo: Memo) -> list[Any]:
        values = [_tokens(self.function, text) for text in self.base.load(records, memo)]
        if [len(tokens) for tokens in values] != self.lengths[records].tolist():
            raise RecordError(
                "the function of Tokenize gave another number of tokens than before. For random tokens, "
                "pass transform a function (text, rng) instead."
            )
        return values
