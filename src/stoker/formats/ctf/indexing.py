"""From a scan of CTF files to their index: what each field is, and which sequences are records."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stoker.core.arrays import Array, Ints
from stoker.core.faults import Faults
from stoker.formats.cntk_streams import unknown_field
from stoker.formats.ctf.grammar import DENSE, IDS, MOST_DIM, SPARSE, UNKNOWN, KnownField, pack_fields
from stoker.formats.ctf.scanning import CtfScanner, ScannedSequences
from stoker.formats.ctf.text import CtfText
from stoker.io.files import Files
from stoker.io.index import Index, Portable, cached_index, saved_index
from stoker.io.mapped import MappedFiles
from stoker.source.column import ones


class CtfOptions(NamedTuple):
    """All that an index depends on. Names are those in the file."""

    fields: Mapping[str, KnownField] = {}
    discover: bool = True
    one_hot: bool = True
    skip_ids: bool = False
    max_errors: int = 0
    defines_size: str | None = None

    def key(self) -> tuple[object, ...]:
        return "ctf", [(name, *field) for name, field in self.fields.items()], *self[1:]


def open_index(files: Files, options: CtfOptions) -> Index:
    """Return the index. One that was saved with the default options serves most others too."""
    saved = saved_index(CtfOptions().key(), files, _PORTABLE) if options != CtfOptions() else None
    if saved and (index := _narrowed(saved, options)):
        return index
    return cached_index(options.key(), files, lambda: _build(files, options), portable=_PORTABLE)


def _narrowed(index: Index, options: CtfOptions) -> Index | None:
    """Return what a scan with these options would find, if the index of all fields tells it."""
    found = {fact["name"]: (number, fact) for number, fact in enumerate(index.facts["fields"])}
    if index.faults or options.max_errors or options.skip_ids or not options.fields.keys() <= found.keys():
        return None
    arrays, fields = {name: index.arrays[name] for name in _PER_RECORD}, []
    for place, name in enumerate(found if options.discover else options.fields):
        (number, fact), given = found[name], options.fields.get(name, KnownField())
        if given.kind not in (UNKNOWN, fact["kind"]) or given.dim < fact["dim"]:
            return None
        one_hot = fact["one_hot"] and options.one_hot
        fields.append(fact | {"dim": fact["dim"] if given.dim == MOST_DIM else given.dim, "one_hot": one_hot})
        if f"lengths {number}" in index.arrays:
            arrays[f"lengths {place}"] = index.arrays[f"lengths {number}"]
    return replace(index, arrays=arrays, facts=index.facts | {"fields": fields})


def _check(index: Index) -> None:
    facts, shape = index.facts, (len(index.ids),)
    index.require("sizes", np.int64, shape, 0, index.require_places())
    index.require("first_lines", np.int64, shape)
    index.require("damaged", np.uint8, shape)
    for name in index.arrays.keys() - _PER_RECORD:
        index.require(name, np.int64, shape, 0, index.arrays["sizes"])
    types = {"name": str, "kind": int, "dim": int, "one_hot": bool, "narrowest": int}
    for fact in facts["fields"]:
        typed = {key: type(value) for key, value in fact.items()} == types
        if not (typed and fact["kind"] in (DENSE, SPARSE) and 0 < fact["dim"] <= MOST_DIM):
            raise ValueError("its fields are damaged")
    numbers = [facts["tolerated"], *dict(facts["left_out"]).values(), *facts["modes"]]
    if not facts["fields"] or set(map(type, numbers)) != {int} or len(facts["modes"]) != len(index.files):
        raise ValueError("its facts are damaged")


_PER_RECORD = ("file", "offsets", "sizes", "first_lines", "damaged")
_PORTABLE = Portable("ctf", 1, _check, lambda index: (index.arrays["file"], index.arrays["offsets"]))


def _scan(files: Files, options: CtfOptions) -> tuple[ScannedSequences, list[dict[str, object]]]:
    """Return the sequences and the facts of each field. Only a file with doubtful samples is scanned again."""
    scanner = CtfScanner(
        files,
        options.fields,
        discover=options.discover,
        check=options.max_errors > 0,
        skip_ids=options.skip_ids,
        one_hot=options.one_hot,
    )
    found = scanner.run()
    _check_present(scanner, found)
    ragged = any(seen["narrowest"].min() < seen["widest"].max() for seen in found.surveys.values())
    if ragged and not scanner.check:
        scanner = replace(scanner, check=True)  # Stray words in a row must not widen its stream.
        found = scanner.run()
    given = options.fields
    fields = {name: _settled(given.get(name, KnownField()), seen) for name, seen in found.surveys.items()}
    if any(seen["dense"].any() and seen["sparse"].any() for seen in found.surveys.values()):
        found = replace(scanner, fields=fields).run()  # Samples of the rarer kind are errors.
    return found, [_facts(name, field, found.surveys[name]) for name, field in fields.items()]


def _build(files: Files, options: CtfOptions) -> Index:
    (found, fields), tolerant = _scan(files, options), options.max_errors > 0
    errors, lacking, unwanted = found.errors, np.zeros(len(found.ids), bool), found.modes[found.file] != IDS
    for name, counts in found.counts.items():
        if options.defines_size in (None, name):
            errors = errors + (counts > found.lines).astype(np.int64)
        lacking |= counts == 0
        unwanted &= counts == 0
    # A damaged line that gives no sample is a faulty record, unless its errors are tolerated.
    sound = errors == 0
    empty = (found.lines == 0) & (tolerant | sound)
    unwanted &= ~empty & (tolerant | sound)
    left_out, dropped = {"without a good sample of any stream": unwanted}, empty | unwanted
    if options.defines_size in found.counts:
        unsized = (found.counts[options.defines_size] == 0) & ~dropped & (tolerant | sound)
        left_out[f"without {options.defines_size!r}"] = unsized
        dropped |= unsized
    faulty = (lacking if tolerant else lacking | ~sound) & ~dropped

    arrays = {name: getattr(found, name) for name in ("file", "offsets", "sizes", "first_lines")}
    arrays["damaged"] = (~sound & tolerant).view(np.uint8)
    for number, counts in enumerate(found.counts.values()):
        if not ((counts == 1) | faulty | dropped).all():
            arrays[f"lengths {number}"] = np.where(faulty, 0, counts).astype(np.int64)
    index = Index(found.ids, files, arrays, {"fields": fields, "modes": found.modes.tolist()})
    text = text_of(index)
    if tolerant and errors.sum() > options.max_errors:
        error = text.fault(int(np.searchsorted(np.cumsum(errors), options.max_errors, "right")))
        error.problem += f" There are {errors.sum():,} errors in all, above max_errors={options.max_errors}."
        raise error
    kept = np.flatnonzero(~dropped)
    faults = Faults(len(kept)).add(np.flatnonzero(faulty[kept]), lambda i: text.fault(int(kept[i]))).checked()
    if not len(kept) and errors.any():
        raise text.fault(int(errors.argmax()))
    index.facts["tolerated"] = int(errors.sum()) * tolerant
    index.facts["left_out"] = {reason: int(which.sum()) for reason, which in left_out.items() if which.any()}
    if len(kept) < len(dropped):
        arrays = {name: array[kept] for name, array in arrays.items()}
        index = replace(index, ids=index.ids.take(kept), arrays=arrays)
    return replace(index, faults=faults)


def text_of(index: Index) -> CtfText:
    fields, arrays = index.facts["fields"], index.arrays
    lengths: list[Ints] = [arrays.get(f"lengths {i}", ones(len(index.ids))) for i in range(len(fields))]
    names, packed = pack_fields({field["name"]: KnownField(field["kind"], field["dim"]) for field in fields})
    per_record = {name: arrays[name] for name in _PER_RECORD}
    files, modes = MappedFiles.of(index.files), np.array(index.facts["modes"])
    return CtfText(files, index.ids, modes=modes, names=names, fields=packed, lengths=lengths, **per_record)


def _check_present(scanner: CtfScanner, found: ScannedSequences) -> None:
    """Raise for a field that was asked for but is on no line, and name those that are."""
    absent = [name for name, counts in found.counts.items() if not counts.any()]
    if absent and not scanner.discover:
        present = list(replace(scanner, discover=True, check=False, one_hot=False).run().counts)
        for name in absent:
            if name not in present:
                raise unknown_field(name, present, scanner.files.paths[0])


def _settled(given: KnownField, seen: Array) -> KnownField:
    """Return the kind and dimension of a field: as given, or else as most of its samples have them."""
    kind = given.kind
    if kind == UNKNOWN:
        sparse = seen["sparse"].sum()
        kind = SPARSE if sparse and sparse >= seen["dense"].sum() else DENSE
    dim = seen["top"].max() + 1 if kind == SPARSE else seen["widest"].max()
    return KnownField(kind, int(dim) if given.dim == MOST_DIM and dim else given.dim)


def _facts(name: str, field: KnownField, seen: Array) -> dict[str, object]:
    return {
        "name": name,
        "kind": field.kind,
        "dim": field.dim,
        "one_hot": bool(seen["one_hot"].all()),
        "narrowest": int(seen["narrowest"].min()),
    }
