"""From a scan of CTF files to their index: what each field is, and which sequences are records."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from stoker.core.arrays import Array, Ints
from stoker.core.faults import Faults
from stoker.formats.cntk_streams import unknown_field
from stoker.formats.ctf.grammar import DENSE, IDS, MOST_DIM, SPARSE, UNKNOWN, pack_fields
from stoker.formats.ctf.scanning import CtfScanner, KnownField, ScannedSequences
from stoker.formats.ctf.text import CtfText
from stoker.io.files import Files
from stoker.io.index import Index
from stoker.io.mapped import MappedFiles
from stoker.source.column import ones


@dataclass(frozen=True)
class CtfOptions:
    """All that an index depends on. Names are those in the file."""

    fields: Mapping[str, KnownField]
    discover: bool
    one_hot: bool
    skip_ids: bool
    max_errors: int
    defines_size: str | None


def build_index(files: Files, options: CtfOptions) -> Index:
    tolerant = options.max_errors > 0
    scanner = CtfScanner(files, options.fields, options.discover, tolerant, options.skip_ids, options.one_hot)
    found = scanner.run()
    _check_present(scanner, found)
    if not tolerant and any(
        seen["narrowest"].min() < seen["widest"].max() for seen in found.surveys.values()
    ):
        scanner = replace(scanner, check=True)  # Stray words in a row must not widen its stream.
        found = scanner.run()
    fields = {
        name: _settled(options.fields.get(name, KnownField()), seen) for name, seen in found.surveys.items()
    }
    if any(seen["dense"].any() and seen["sparse"].any() for seen in found.surveys.values()):
        found = replace(scanner, fields=fields).run()  # Samples of the rarer kind are errors.
    facts = {"fields": [_facts(name, field, found.surveys[name]) for name, field in fields.items()]}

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
    index = Index(found.ids, files, arrays, {**facts, "modes": found.modes.tolist()})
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
        index = replace(
            index, ids=index.ids.take(kept), arrays={n: array[kept] for n, array in arrays.items()}
        )
    return replace(index, faults=faults)


def text_of(index: Index) -> CtfText:
    fields, arrays = index.facts["fields"], index.arrays
    lengths: list[Ints] = [arrays.get(f"lengths {i}", ones(len(index.ids))) for i in range(len(fields))]
    names, packed = pack_fields(*([field[fact] for field in fields] for fact in ("name", "kind", "dim")))
    per_record = {name: arrays[name] for name in ("file", "offsets", "sizes", "first_lines", "damaged")}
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
