"""`combine_egs.sh`: one egs directory for several languages, made of lists that point into theirs."""

import itertools
import math
import os
from collections.abc import Sequence
from pathlib import Path

from stoker.core.errors import FormatError, StokerError
from stoker.egs.runs import Summary, log
from stoker.formats.kaldi.egs.folders import archive_count, read_setting
from stoker.formats.kaldi.egs.outline import Kind
from stoker.formats.kaldi.reading import read_script
from stoker.formats.kaldi.specifiers import decode_name, encode_name
from stoker.io.output import Outputs
from stoker.io.publishing import refuse_overwriting

_PREFIXES: dict[Kind, str] = {"plain": "egs", "chain": "cegs"}
_SUBSETS = ("combine", "train_diagnostic", "valid_diagnostic")
_CONTEXTS = ("left_context", "right_context", "left_context_initial", "right_context_final")

Entries = list[tuple[bytes, bytes]]
Lines = tuple[int, int, int]  # A language, and the first and stop of its lines.


def _shared_settings(folders: list[Path]) -> dict[str, bytes]:
    """Return the first language's settings by file name, once the other languages are seen to agree."""
    names = ["cmvn_opts", *(f"info/{name}" for name in ("feat_dim", "ivector_dim", *_CONTEXTS))]
    if read_setting(folders[0] / "info/ivector_dim").strip() != "0":
        names.append("info/final.ie.id")
    settings = {name: encode_name(read_setting(folders[0] / name)) for name in (*names, "info/frames_per_eg")}
    for folder, name in itertools.product(folders[1:], names):
        wanted = read_setting(first := folders[0] / name).strip()
        if not (folder / name).is_file():
            log.warning("%s is missing, so it cannot be compared with %s", folder / name, first)
        elif (found := read_setting(folder / name).strip()) != wanted:
            raise StokerError(
                f"{folder / name} has {found!r}, but {first} has {wanted!r}; "
                "make all languages' egs with the same settings"
            )
    return settings


def _read_lists(paths: list[Path]) -> list[Entries]:
    """Return each language's keys and places, once it is sure that no key is in two languages."""
    lists = [[(key, place) for _, key, place in read_script(str(path))] for path in paths]
    owners: dict[bytes, int] = {}
    for language, path in enumerate(paths):
        for key, _ in lists[language]:
            if owners.setdefault(key, language) != language:
                raise FormatError(
                    f"{paths[owners[key]]} has this key too, so both egs would get one output and weight; "
                    "give each language's utterances a prefix of their own",
                    file=str(path),
                    key=decode_name(key),
                )
    return lists


def _allot(totals: list[int], archives: int, block_size: int) -> list[list[Lines]]:
    """Return the blocks of each archive. The language with the largest share of its lines left goes next."""
    taken, allotted = [0] * len(totals), []
    for archives_left in range(archives, 0, -1):
        count = round((sum(totals) - sum(taken)) / block_size / archives_left)
        blocks = []
        for _ in range(count + (len(totals) if archives_left == 1 else 0)):
            shares = [(total - done) / (total or 1) for total, done in zip(totals, taken, strict=True)]
            language = shares.index(max(shares))
            first, taken[language] = taken[language], min(taken[language] + block_size, totals[language])
            if first < taken[language]:
                blocks.append((language, first, taken[language]))
        allotted.append(blocks)
    return allotted


def _allot_to_all(totals: list[int], archives: int, block_size: int, name: str) -> list[list[Lines]]:
    """Allot with a block so small that no archive stays empty, for training fails on an empty one."""
    if sum(totals) < archives:
        raise StokerError(f"the {name}.scp files have {sum(totals)} egs, too few to fill {archives} list(s)")
    size = block_size
    while not all(allotted := _allot(totals, archives, size)):
        size = min(size // 2, sum(totals) // archives)
    if size < block_size:
        log.warning("blocks of %d egs would leave a list empty; using blocks of %d", block_size, size)
    return allotted


def _spell_weights(weights: Sequence[float | str] | None, count: int) -> list[bytes]:
    spelled = ["1.0"] * count if weights is None else [str(weight).strip() for weight in weights]
    try:
        sound = all(0 <= float(text) < math.inf and text.isascii() and "_" not in text for text in spelled)
    except ValueError:
        sound = False
    if not sound or len(spelled) != count:
        raise ValueError(f"expected {count} weights, each a number from 0, but got {','.join(spelled)!r}")
    return [text.encode() for text in spelled]


def _list_files(
    stem: str, number: str, blocks: list[Lines], lists: list[Entries], weights: list[bytes]
) -> dict[str, bytes]:
    """Return one list of egs, and its tables of outputs and weights, by their names."""
    chosen = [(*entry, language) for language, first, stop in blocks for entry in lists[language][first:stop]]
    return {
        f"{stem}{number}.scp": b"".join(b"%s %s\n" % (key, place) for key, place, _ in chosen),
        f"{stem}.output{number}.ark": b"".join(
            b"%s output-%d\n" % (key, language) for key, _, language in chosen
        ),
        f"{stem}.weight{number}.ark": b"".join(
            b"%s %s\n" % (key, weights[language]) for key, _, language in chosen
        ),
    }


def combine(
    folders: Sequence[str | os.PathLike[str]],
    destination: str | os.PathLike[str],
    *,
    block_size: int = 256,
    lang2weight: Sequence[float | str] | None = None,
    stage: int = 0,
    kind: Kind | None = None,
) -> Summary:
    """Mix the egs directories of several languages into lists in `destination`. No eg is read.

    `block_size` consecutive egs come from one language at a time. Language K trains `output-K`, with the
    weight `lang2weight[K]`. A `stage` above 0 leaves the training lists as they are.
    """
    if isinstance(folders, str | os.PathLike) or not folders:
        raise ValueError("combine needs a list of one or more egs directories")
    if block_size < 1:
        raise ValueError(f"the block size must be at least 1, not {block_size}")
    sources, target, summary = [Path(folder) for folder in folders], Path(destination), Summary()
    weights = _spell_weights(lang2weight, len(sources))
    if any(source.resolve() == target.resolve() for source in sources):
        raise ValueError(f"{target} is one of the inputs, whose lists would be lost; name a new directory")
    prefix = _PREFIXES[kind or ("chain" if (sources[0] / "cegs.scp").exists() else "plain")]
    archives, languages = sum(map(archive_count, sources)), b"%d\n" % len(sources)
    files = _shared_settings(sources) | {"info/num_archives": b"%d\n" % archives, "info/num_tasks": languages}
    paths = {name: [source / f"{name}.scp" for source in sources] for name in (prefix, *_SUBSETS)}
    every = {name: _read_lists(own) for name, own in paths.items()}
    with Outputs() as outputs:

        def write(contents: dict[str, bytes]) -> None:
            try:
                (target / "info").mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise StokerError(f"cannot make {target / 'info'}: {error.strerror}") from None
            inputs = map(str, itertools.chain(*paths.values()))
            refuse_overwriting([str(target / name) for name in contents], inputs)
            for name, content in contents.items():
                with outputs.open(target / name) as stream:
                    stream.write(content)

        for name, lists in every.items():
            totals = [len(lines) for lines in lists]
            if name != prefix:
                write(_list_files(name, "", _allot(totals, 1, block_size)[0], lists, weights))
                files |= {f"info/{name}.num_archives": b"1\n", f"info/{name}.num_tasks": languages}
            elif stage <= 0:
                for i, blocks in enumerate(_allot_to_all(totals, archives, block_size, name), 1):
                    write(_list_files(name, f".{i}", blocks, lists, weights))
                summary.read = summary.written = sum(totals)
        write(files)
    return summary
