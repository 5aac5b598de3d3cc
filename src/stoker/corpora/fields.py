"""What a list says about its records besides their audio, gathered a block at a time in little memory."""

import json
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from stoker.core.arrays import Array
from stoker.core.errors import FormatError
from stoker.core.strings import Strings
from stoker.core.urls import redact
from stoker.corpora.growing import Growing, GrowingStrings
from stoker.io.index import Index
from stoker.source.column import Column
from stoker.source.memory_columns import ArrayColumn, TextColumn
from stoker.source.table import Table

log = logging.getLogger("stoker")

Missing = Literal["raise", "drop"]

FIELDS = ("text", "speaker", "language", "gender", "label")
_TARGETS = ("text", "label")  # A record that lacks one of these cannot be trained on.
_NAMES = ("speaker", "language", "locale")  # In a table these are text, even if spelt 19 or nan.
_MOST_LOST = 0.1  # As in `join`.
_INTEGER = re.compile(r"-?(0|[1-9]\d{0,17})")
_FRACTION = re.compile(r"-?(0|[1-9]\d{0,17})?(\.\d+)?(?<=\d)([eE][-+]?\d+)?|nan|-?inf(inity)?", re.I)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value)


def as_texts(values: Sequence[Any], types: set[type] | None = None) -> Sequence[str]:
    """Return `as_text` of each. `types` are theirs, if the caller knows them."""
    types = types or set(map(type, values))
    return values if types == {str} else [*map(str if types <= {int, float} else as_text, values)]


class _GrowingField:
    def __init__(self, absent: int) -> None:
        self.texts, self.absent, self.types = GrowingStrings(), Growing(bool), set[type]()
        self.add([None] * absent)

    def add(self, values: Sequence[Any]) -> None:
        self.types |= (types := set(map(type, values)))
        self.absent.add(
            [value is None for value in values] if type(None) in types else np.zeros(len(values), bool)
        )
        self.texts.add(as_texts(values, types))


class GrowingFields:
    """The values of named fields. `None` stands for one that a record lacks.

    A field whose values are all numbers gives numbers. With `is_table`, as in CSV, their spelling tells.
    """

    def __init__(self, *, is_table: bool = False) -> None:
        self._fields, self.count, self._is_table = dict[str, _GrowingField](), 0, is_table

    def add(self, count: int, columns: Mapping[str, Sequence[Any]]) -> None:
        for name, values in columns.items():
            # An empty column is kept, so that the tables of one corpus have the same streams.
            is_kept = self._is_table and name not in _TARGETS
            if name not in self._fields and (is_kept or values.count(None) < count):
                self._fields[name] = _GrowingField(self.count)
        for name, field in self._fields.items():
            field.add(columns.get(name) or [None] * count)
        self.count += count

    def expect(self, name: str) -> None:
        """Keep this field even if no record has a value for it."""
        if name not in self._fields:
            self._fields[name] = _GrowingField(self.count)

    def store(self, index: Index, file: str, wanted: Sequence[str] | None) -> Index:
        """Add the fields to the index, and return it. `wanted` are those that must be there."""
        for name in wanted or ():
            if name not in self._fields:
                raise FormatError(f"no record has the field {name!r}. Check its spelling.", file=file)
        found = [*(name for name in FIELDS if name in self._fields), *self._fields]
        names = list(dict.fromkeys(found if wanted is None else wanted))
        index.facts.update(fields=names, list=redact(file), lost=[])
        lacking = {}
        for name in names:
            field = self._fields.pop(name)
            packed, absent = field.texts.packed(), field.absent.array()
            if (numbers := self._numbers(name, field, Strings.packed(*packed))) is None:
                index.arrays[f"text {name}"], index.arrays[f"offsets of {name}"] = packed
            else:
                index.arrays[f"numbers {name}"] = numbers
            if name in _TARGETS:
                lacking[name] = absent
            elif absent.any() and not self._is_table:
                blank = "''" if numbers is None else "NaN"
                problem = f"{absent.sum()} of {len(absent)} records have no {name!r}"
                log.warning("%s: %s, and get %s.", redact(file), problem, blank)
        kept = np.ones(self.count, bool)
        for name in filter(lacking.__contains__, _TARGETS):
            if len(lost := np.flatnonzero(lacking[name] & kept)):
                index.facts["lost"].append((name, len(lost), list(index.ids.take(lost[:3]))))
                kept[lost] = False
        if index.facts["lost"]:
            index.arrays["kept"] = np.flatnonzero(kept)
        return index

    def _numbers(self, name: str, field: _GrowingField, texts: Strings) -> Array | None:
        types = field.types - {type(None)}
        may_be_numbers = name not in _NAMES if self._is_table else types <= {int, float}
        if name == "text" or not (types and may_be_numbers):
            return None
        if not all(_FRACTION.fullmatch(text) for text in texts[:16] if text):
            return None
        spellings, which = texts.unique()
        # A record without a label is left out, so that does not make the others fractions.
        if all(_INTEGER.fullmatch(text) or (not text and name in _TARGETS) for text in spellings):
            return np.array([int(text or 0) for text in spellings], np.int64)[which]
        if all(_FRACTION.fullmatch(text) for text in spellings if text):
            return np.array([float(text or "nan") for text in spellings])[which]
        return None


def table_with_fields(
    index: Index, columns: Mapping[str, Column], faults: Mapping[int, FormatError], missing: Missing
) -> Table:
    """Return a table of `columns` and the index's fields, without the records that lack a text or label."""
    arrays, columns = index.arrays, dict(columns)
    for name in index.facts.get("fields", ()):
        if f"numbers {name}" in arrays:
            columns[name] = ArrayColumn(arrays[f"numbers {name}"])
        else:
            columns[name] = TextColumn(index.strings(f"text {name}", f"offsets of {name}"))
    count, left_out = len(index.ids), dict(index.facts.get("left_out", {}))
    for name, lost, examples in index.facts.get("lost", ()):
        report_lost(f"true {name}", lost, examples, count, index.facts["list"], missing)
        count, left_out[f"no {name}"] = count - lost, lost
    table = Table(index.ids, columns, faults=faults, left_out=left_out)
    return table.take(arrays["kept"]) if "kept" in arrays else table


def report_lost(what: str, lost: int, examples: list[str], count: int, file: str, missing: Missing) -> None:
    """Warn that some of `count` records are left out for lack of something, or raise if they are many."""
    message = f"{lost:,} of the {count:,} records have no {what}, such as {examples}."
    if lost == count or (lost > _MOST_LOST * count and missing != "drop"):
        advice = "Pass missing='drop' to leave them out" if lost < count else "Check the list"
        raise FormatError(f"{message} {advice}, or ask only for the streams that all have.", file=file)
    log.warning("%s: %s They are left out.", redact(file), message)


def names_in(option: Iterable[str] | None) -> list[str] | None:
    """Return an option that is one name or several."""
    return None if option is None else [option] if isinstance(option, str) else list(dict.fromkeys(option))
