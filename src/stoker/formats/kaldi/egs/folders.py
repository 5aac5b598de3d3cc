"""Which tables an argument of `read_egs` stands for: an rspecifier, a path, a glob or an egs directory."""

import os
import re
from typing import Literal, NamedTuple

from stoker.core.errors import FormatError, StokerError
from stoker.formats.kaldi.specifiers import ReadSpecifier, specifier_of
from stoker.io.lines import read_text


class EgsTables(NamedTuple):
    """Archives or lists of egs. Those combined from languages each have tables of names and weights."""

    form: Literal["ark", "scp"]
    names: list[str]
    permissive: bool = False
    outputs: tuple[str, ...] = ()
    weights: tuple[str, ...] = ()

    def specifiers(self) -> list[ReadSpecifier]:
        return [ReadSpecifier(self.form, name, permissive=self.permissive) for name in self.names]


def _count(text: str, file: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,6}", text.strip()):
        raise FormatError(f"expected the number of archives, but found {text.strip()[:20]!r}", file=file)
    return int(text)


def read_setting(path: str | os.PathLike[str]) -> str:
    """Return the text of a small file of an egs directory."""
    try:
        return read_text(path, 1 << 16)
    except OSError as error:
        raise StokerError(f"cannot read {path}: {error.strerror}; is that a whole egs directory?") from None


def archive_count(folder: str | os.PathLike[str]) -> int:
    path = os.path.join(folder, "info/num_archives")
    return _count(read_setting(path), path)


def _numbered(folder: str, entries: set[str], pattern: str) -> list[str]:
    """Return the paths that `pattern` gives for 1, 2 and so on, if there are any."""
    head, _, tail = pattern.partition("{}")
    found = (re.fullmatch(rf"{re.escape(head)}([1-9]\d{{0,6}}){re.escape(tail)}", entry) for entry in entries)
    count = max((int(match[1]) for match in found if match), default=0)
    # The count matters both ways: an archive may be missing, and an earlier run may have left more.
    if count and os.path.isfile(os.path.join(folder, "info/num_archives")):
        count = archive_count(folder)
    return [os.path.join(folder, pattern.format(i + 1)) for i in range(count)]


def _chain2_settings(folder: str) -> dict[str, str]:
    """Return the lines of `info.txt` if chain2's scripts wrote one, and else nothing."""
    path = os.path.join(folder, "info.txt")
    lines = read_setting(path).split("\n") if os.path.isfile(path) else []
    settings = {words[0]: words[1] for words in map(str.split, lines) if len(words) > 1}
    return settings if settings.get("dir_type", "").endswith("_chain_egs") else {}


def _in_chain2_folder(folder: str, subset: str | None, settings: dict[str, str]) -> EgsTables:
    if subset is None and settings["dir_type"] == "randomized_chain_egs":
        count = _count(settings.get("num_scp_files", ""), os.path.join(folder, "info.txt"))
        names = [(f"train.{i}.scp", f"train.weight.{i}.ark") for i in range(1, count + 1)]
    else:
        name = subset or ("all" if settings["dir_type"] == "raw_chain_egs" else "train")
        if not os.path.exists(os.path.join(folder, f"{name}.scp")):
            raise StokerError(
                f"{folder} has no {name}.scp. chain2's subsets are heldout_subset and train_subset"
            )
        names = [(f"{name}.scp", f"{name}.weight.ark")]
    lists, weights = ([os.path.join(folder, name) for name in each] for each in zip(*names, strict=True))
    return EgsTables("scp", lists, weights=tuple(weights) if any(map(os.path.exists, weights)) else ())


def is_egs_folder(folder: str) -> bool:
    listed = any(re.fullmatch(r"c?egs\.(\d+\.)?(ark|scp)", entry) for entry in os.listdir(folder))
    return listed or bool(_chain2_settings(folder))


def _in_folder(folder: str, subset: str | None) -> EgsTables:
    if settings := _chain2_settings(folder):
        return _in_chain2_folder(folder, subset, settings)
    entries = set(os.listdir(folder))
    for prefix in ("cegs", "egs"):
        name = subset or prefix
        if subset is None and f"{prefix}.output.1.ark" in entries:
            patterns = f"{prefix}.{{}}.scp", f"{prefix}.output.{{}}.ark", f"{prefix}.weight.{{}}.ark"
            lists, outputs, weights = (_numbered(folder, entries, pattern) for pattern in patterns)
            if not len(lists) == len(outputs) == len(weights):
                raise StokerError(f"{folder} lacks some of its lists of egs or weights; combine them again")
            return EgsTables("scp", lists, outputs=tuple(outputs), weights=tuple(weights))
        if f"{name}.output.ark" in entries:
            script, output, weight = (
                os.path.join(folder, name + end) for end in (".scp", ".output.ark", ".weight.ark")
            )
            return EgsTables("scp", [script], outputs=(output,), weights=(weight,))
        if subset is None and (archives := _numbered(folder, entries, f"{prefix}.{{}}.ark")):
            return EgsTables("ark", archives)
        if subset and f"{subset}.{prefix}" in entries:
            return EgsTables("ark", [os.path.join(folder, f"{subset}.{prefix}")])
    for name in [subset] if subset else ["cegs", "egs"]:
        if f"{name}.scp" in entries:
            return EgsTables("scp", [os.path.join(folder, f"{name}.scp")])
    wanted = (
        f"{subset}.cegs, {subset}.egs or {subset}.scp" if subset else "cegs.1.ark, egs.1.ark or their scp"
    )
    raise StokerError(f"{folder} is not an egs directory: it has no {wanted}")


def find_tables(egs: str | os.PathLike[str], subset: str | None = None) -> EgsTables:
    name = os.fspath(egs)
    if os.path.isdir(os.path.expanduser(name)):
        return _in_folder(os.path.expanduser(name), subset)
    if subset is not None:
        raise ValueError(f"{subset=} needs an egs directory, and {name!r} is none")
    from stoker.formats.kaldi.inputs import inputs_named  # `combine` needs no NumPy.

    table = specifier_of(egs)
    return EgsTables(table.kind, inputs_named(table.name), permissive=table.permissive)
