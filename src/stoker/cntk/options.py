"""Looking up CNTK's options, whether they come from Python dicts or from a BrainScript file.

Names ignore case, and a name that a block lacks is looked up in the blocks around it.
"""

import difflib
import logging
import math
import numbers
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol, runtime_checkable

from stoker.core.errors import FormatError

log = logging.getLogger("stoker")

MOST_ITEMS = 100_000  # In one array.
_LARGEST = 2**64 - 1
_BOOLEANS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}
_AS_CTF = "Write the data as CTF ({}), and use CNTKTextFormatReader."
_NOT_PROVIDED = {
    **dict.fromkeys(["ucifastreader", "ucireader"], _AS_CTF.format("CNTK's uci2ctf.py does that")),
    **dict.fromkeys(["lmsequencereader", "lusequencereader"], _AS_CTF.format("CNTK's txt2ctf.py does that")),
    **dict.fromkeys(["libsvmbinaryreader", "sparsepcreader", "dssmreader"], _AS_CTF.format("sparse fields")),
    "binaryreader": "It reads another reader's cache. Use that reader, or stoker convert and CNTKBinaryReader.",
    "htkmlfbinarydeserializer": "Use HTKMLFDeserializer on the text MLF that the file was made from.",
    "latticedeserializer": "For sequence training, use stoker.read_egs and stoker.chain on Kaldi's chain egs.",
}


class OptionError(FormatError, ValueError):
    """Options are wrong or conflict. CNTK raises `RuntimeError` for some and `ValueError` for others."""


class Default(int):
    """A default value that can be told from the same number given by the caller."""


@runtime_checkable
class Deferred(Protocol):
    """A value in a file, which is worked out only when it is used."""

    @property
    def line(self) -> int | None: ...

    def is_block(self, scope: "OptionBlock") -> bool: ...

    def resolve(self, scope: "OptionBlock") -> Any: ...


class OptionEntry(NamedTuple):
    name: str
    value: Any
    owner: "OptionBlock"


class OptionBlock(Mapping[str, Any]):
    """One block. As a mapping it gives numbers, booleans, text, lists and further blocks.

    `types` has users' own sources and transforms, by the `type` that names them. A block inherits it and `file`.
    """

    def __init__(
        self,
        values: Mapping[str, Any],
        name: str,
        parent: "OptionBlock | None" = None,
        *,
        file: str | None = None,
        types: Mapping[str, Any] | None = None,
    ) -> None:
        self.name, self.parent = name, parent
        self.file: str | None = parent.file if parent is not None else file
        self.types: Mapping[str, Any] = parent.types if parent is not None else types or {}
        self.line: int | None = getattr(values, "line", None)
        self.values_given = values
        self._entries = {key.lower(): OptionEntry(key, value, self) for key, value in values.items()}

    def __iter__(self) -> Iterator[str]:
        return (entry.name for entry in self._entries.values())

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self.find(name) is not None

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        return self._typed(self.value(name), name)

    def __repr__(self) -> str:
        return f"<OptionBlock of {self.name!r}: {', '.join(self)}>"

    def _typed(self, value: Any, name: str) -> Any:
        if isinstance(value, Mapping):
            return OptionBlock(value, name, self)
        if isinstance(value, list):
            return [self._typed(item, name) for item in value]
        if isinstance(value, str):
            if re.fullmatch(r"[-+]?[\d.]+([eE][-+]?\d+)?", value):
                with suppress(ValueError):
                    return int(value) if value.lstrip("+-").isdecimal() else float(value)
            return {"true": True, "false": False}.get(value.lower(), value)
        return value

    def owns(self, name: str) -> bool:
        """Tell whether this very block sets an option."""
        return name.lower() in self._entries

    def find(self, name: str) -> OptionEntry | None:
        entry = self._entries.get(name.lower())
        return self.parent.find(name) if entry is None and self.parent is not None else entry

    def visible(self) -> list[str]:
        """Return the names in this block and in those around it."""
        return [*self, *(() if self.parent is None else self.parent.visible())]

    def error(self, problem: str, name: str | None = None) -> OptionError:
        """Return an error about this block, or about one of its options."""
        entry = self.find(name) if name else None
        line = self.line if entry is None else getattr(entry.value, "line", None)
        return OptionError(f"in {self.name!r}: {problem}", file=self.file, line=line)

    def value(self, name: str, default: Any = None) -> Any:
        """Return an option as it was given. Without a default it is required."""
        entry = self.find(name)
        if entry is not None:
            return entry.value.resolve(entry.owner) if isinstance(entry.value, Deferred) else entry.value
        if default is None:
            like = closest(name, self)
            hint = f" Is {like!r} a misspelling of it?" if like else ""
            raise self.error(f"{name} is missing.{hint}", like)
        return default

    def _single(self, name: str, default: Any) -> Any:
        value = self.value(name, default)
        if isinstance(value, list | tuple) and len(value) == 1:
            value = value[0]
        if isinstance(value, list | tuple | Mapping) or value is None:
            raise self.error(f"{name} must be a single value", name)
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    def text(self, name: str, default: str | None = None) -> str:
        return str(self._single(name, default))

    def path(self, name: str) -> str:
        if not (path := self.text(name)).strip():
            raise self.error(f"{name} is empty, but must be a path", name)
        return path

    def choice(self, name: str, choices: Iterable[str], default: str | None = None) -> str:
        """Return the one of `choices` that an option names, in any case."""
        value, known = self.text(name, default), {choice.lower(): choice for choice in choices}
        if value.lower() not in known:
            if instead := _NOT_PROVIDED.get(value.lower()):
                raise self.error(f"stoker has no {value}. {instead}", name)
            listed, hint = ", ".join(known.values()), suggestion(value, known.values())
            raise self.error(f"{name} is {value!r}, but must be one of {listed}.{hint}", name)
        return known[value.lower()]

    def kind(self, choices: Iterable[str]) -> str:
        """Return the block's own `type`: one of `choices`, or of `types`."""
        if not self.owns("type"):
            self.check_syntax()
            raise self.error("a block has no type")
        return self.choice("type", [*choices, *self.types])

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.text(name, str(default))
        if value.lower() not in _BOOLEANS:
            raise self.error(f"{name} is {value!r}, but must be true or false", name)
        return _BOOLEANS[value.lower()]

    def number(self, name: str, default: float | None = None) -> float:
        return self._number(name, self._single(name, default))

    def integer(self, name: str, default: int | None = None, *, least: int = 0, most: int = _LARGEST) -> int:
        return self._integer(name, self._single(name, default), least, most)

    def numbers(self, name: str, default: float | None = None) -> list[float]:
        return [self._number(name, item) for item in self.array(name, default)]

    def integers(
        self, name: str, default: int | None = None, *, least: int = 0, most: int = _LARGEST
    ) -> list[int]:
        return [self._integer(name, item, least, most) for item in self.array(name, default)]

    def _number(self, name: str, value: Any) -> float:
        with suppress(TypeError, ValueError, OverflowError):
            if math.isfinite(number := float(value)):
                return number
        raise self.error(f"{name} is {value!r:.60}, but must be a number", name)

    def _integer(self, name: str, value: Any, least: int, most: int) -> int:
        exact = isinstance(value, numbers.Integral) or re.fullmatch(r"[0-9]{1,20}", str(value))
        number = int(value) if exact else self._number(name, value)
        if number != int(number) or number < least:
            raise self.error(f"{name} is {value!r}, but must be a whole number from {least}", name)
        if number > most:
            raise self.error(f"{name} is {value!r}, but must be a whole number up to {most:,}", name)
        return int(number)

    def array(self, name: str, default: Any = None) -> list[Any]:
        """Return the items of `a:b:c`, with `x*3` spelt out. One value is an array of one."""
        value, items = self.value(name, default), list[Any]()
        for given in value if isinstance(value, list | tuple) else [value]:
            if not isinstance(given, str):
                items.append(given)
                continue
            for item in re.split(r":(?!//)", given):  # The colon of a URL joins.
                text, star, times = item.rpartition("*")
                repeats = star and re.fullmatch(r"\s*[0-9]{1,9}\s*", times)
                if len(items) + (count := int(times) if repeats else 1) > MOST_ITEMS:
                    raise self.error(f"{name} has more than {MOST_ITEMS:,} items", name)
                items += [(text if repeats else item).strip()] * count
        return items

    def block(self, name: str) -> "OptionBlock":
        value = self.value(name)
        if not isinstance(value, Mapping):
            raise self.error(f"{name} must be a block", name)
        return OptionBlock(value, name, self)

    def blocks(self, name: str) -> list["OptionBlock"]:
        items = self.array(name)
        if not all(isinstance(item, Mapping) for item in items):
            raise self.error(f"{name} must be an array of blocks", name)
        return [OptionBlock(item, name, self) for item in items]

    def children(self) -> list["OptionBlock"]:
        """Return the blocks in this block."""
        blocks = []
        for name, value in self.values_given.items():  # Streams from Python may differ only in case.
            if isinstance(value, Deferred) and value.is_block(self):
                value = value.resolve(self)
            if isinstance(value, Mapping):
                blocks.append(OptionBlock(value, name, self))
        return blocks

    def check_syntax(self) -> None:
        """Raise if the block holds anything but assignments."""
        if strays := getattr(self.values_given, "strays", None):
            line, text = strays[0]
            raise OptionError(f"expected name = value, but found {text!r:.60}", file=self.file, line=line)

    def expect(self, *known: Sequence[str]) -> None:
        """Warn of each option in this block that is not known, and that no `$Name$` refers to."""
        self.check_syntax()
        names = [name for group in known for name in group]
        harmless = {name.lower() for name in (*names, *getattr(self.values_given, "variables", ()))}
        for name in self:
            if name.lower() not in harmless:
                problem = f"the option {name!r} is unknown, and ignored.{suggestion(name, names)}"
                log.warning("%s", self.error(problem, name))


def closest(name: str, known: Iterable[str]) -> str | None:
    """Return the known name that `name` may be a misspelling of."""
    lowered = {other.lower(): other for other in known}
    return next((lowered[match] for match in difflib.get_close_matches(name.lower(), lowered, 1, 0.7)), None)


def suggestion(name: str, known: Iterable[str]) -> str:
    return f" Did you mean {like!r}?" if (like := closest(name, known)) else ""
