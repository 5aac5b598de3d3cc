"""The table of `stoker egs` commands: their options, and the names under which `link` offers them."""

import logging
import re
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from stoker import egs
from stoker.cli.egs_options import Option, Options, boolean, integer, real

if TYPE_CHECKING:
    from stoker.egs.runs import Summary

log = logging.getLogger("stoker")
_MOST_PROCESSES = 4  # By default. Recipes run many of these commands side by side.


class Command(NamedTuple):
    """One command. `run` gets the positional arguments, then `kind` and the options that are set by name.

    `links` maps each of Kaldi's names to the kind of egs that it takes. A `script` has the option syntax
    and exit statuses of Kaldi's scripts.
    """

    about: str
    arguments: str
    run: Callable[..., "Summary"]
    options: Options
    links: dict[str, str]
    succeeded: Callable[["Summary"], bool] = lambda summary: summary.written > 0
    script: bool = False

    def takes(self, count: int) -> bool:
        """Tell whether so many positional arguments fit the usage in `arguments`."""
        needed = len(re.sub(r"\[.*?\]", "", self.arguments).split())
        return needed <= count and ("..." in self.arguments or count <= len(self.arguments.split()))


def _call(name: str, /, *arguments: Any, **options: Any) -> "Summary":
    """Run the function of `stoker.egs`, once or for each part. Like Kaldi, it runs an scp's commands."""
    function = getattr(egs, name)
    if name != "shuffle_all" and not options.keys().isdisjoint(_TASKS):
        if "parts" not in options:
            raise ValueError("--jobs and --scheduler share out parts; say how many there are with --parts")
        function = partial(egs.in_parts, function)
    summary: Summary = function(*arguments, allow_commands=True, **options)
    return summary


def _make(name: str, /, *arguments: str, kind: str | None, **options: Any) -> "Summary":
    """Run a command that works on graphs. Unless it runs as tasks, it uses several cores."""
    if options.keys().isdisjoint(("jobs", "scheduler")):
        from stoker.core.threads import default_threads

        options.setdefault("processes", min(default_threads(), _MOST_PROCESSES))
    if "ivectors" in options:
        options["online_ivectors"] = options.pop("ivectors")
    return _call(name, *arguments, **options)


def _get(*arguments: str, kind: str | None, **options: Any) -> "Summary":
    if kind == "plain" and len(arguments) > 3:
        log.error("expected FEATS POSTERIORS OUT, but got %d arguments", len(arguments))
        return egs.Summary()
    if kind == "plain" and "num_pdfs" not in options:
        raise ValueError("the option --num-pdfs is required")
    graph = arguments[0] if len(arguments) > 3 else None
    return _make("get", *arguments[-3:], kind=kind, normalization_fst=graph, **options)


def _get_end_to_end(*arguments: str, **options: Any) -> "Summary":
    graph = arguments[0] if len(arguments) > 4 else None
    features, graphs, model, destination = arguments[-4:]
    options = {"num_frames": None, "normalization_fst": graph, "transition_model": model, **options}
    return _make("get", features, graphs, destination, end_to_end=True, **options)


def _shuffle_all(*arguments: str, **options: Any) -> "Summary":
    return _call("shuffle_all", arguments[:-1], arguments[-1], **options)


def _pair(name: str) -> dict[str, str]:
    return {f"nnet3-{name}-egs": "plain", f"nnet3-chain-{name}-egs": "chain"}


def _widths(text: str) -> list[int] | None:
    return None if text == "-1" else [integer(width) for width in text.split(",")]


def _edge_context(text: str) -> int | None:
    return None if integer(text) < 0 else integer(text)


def _chain(option: Option) -> Option:
    return option._replace(only="chain")


def _frame(text: str) -> int | str | None:
    return (text or None) if text in ("", "random") else integer(text)


def _obsolete(name: str) -> dict[str, Option]:
    def warn(_: str) -> None:
        log.warning("the option --%s is obsolete and has no effect", name)

    return {name: Option(warn, "obsolete; has no effect", passed=False)}


def _combine(count: str, *folders: str, **options: Any) -> "Summary":
    if not count.isdecimal() or int(count) != len(folders) - 1:
        raise ValueError(f"expected {count} input directories and an output, but got {len(folders)} in all")
    return egs.combine(folders[:-1], folders[-1], **options)


_OWN = "stoker"  # No kind of egs, so no link offers the option.
_TASKS = {
    "parts": Option(integer, "how many parts there are; JOB in a name stands for 1, 2, ...", only=_OWN),
    "jobs": Option(integer, "run the parts on so many processes here (1)", only=_OWN),
    "scheduler": Option(str, "run the parts on the Dask cluster at this address", only=_OWN),
}
_SRAND = {"srand": Option(integer, "seed of the random numbers (0)")}
_NORMALIZE_OPTIONS = {
    "normalization-fst-scale": Option(real, "multiplies the costs of the normalization graph (1)"),
    "processes": Option(integer, f"how many work on graphs (the cores, up to {_MOST_PROCESSES})"),
}
_GET_OPTIONS = {
    "num-pdfs": Option(integer, "columns of the targets; needed for plain egs", only="plain"),
    "num-frames": Option(_widths, "chunk widths, the main one first, as in 150,110,90; -1: whole (1)"),
    "num-frames-overlap": Option(integer, "the overlap of chunks to aim for (0)"),
    "frame-subsampling-factor": Option(integer, "input frames for each output frame (1)"),
    "left-context": Option(integer, "input frames before a chunk (0)"),
    "right-context": Option(integer, "input frames after a chunk (0)"),
    "left-context-initial": Option(_edge_context, "the same for an utterance's first chunk (-1: alike)"),
    "right-context-final": Option(_edge_context, "the same for an utterance's last chunk (-1: alike)"),
    "compress": Option(boolean, "compress the inputs (true)"),
    "online-ivectors": Option(str, "table of a matrix of ivectors for each utterance"),
    "ivectors": Option(str, "the same as --online-ivectors"),
    "online-ivector-period": Option(integer, "frames for each row of ivectors (1)"),
    "length-tolerance": Option(integer, "frames by which features and ivectors may differ (100)"),
    "targets-length-tolerance": Option(integer, "the same for posteriors (2)", only="plain"),
    "supervision-length-tolerance": _chain(Option(integer, "the same for supervisions and weights (1)")),
    "deriv-weights-rspecifier": _chain(Option(str, "table of a weight for each output frame")),
    "transition-model": _chain(Option(str, "make unconstrained egs, from supervisions of transition ids")),
    "long-key": _chain(Option(boolean, "write keys as utt-start-left-width-right-v1 (false)")),
    "srand": _chain(Option(integer, "seed of the random numbers (0)")),
    **{name: _chain(option) for name, option in _NORMALIZE_OPTIONS.items()},
}

_NOT_END_TO_END = (
    "num-pdfs",
    "targets-length-tolerance",
    "supervision-length-tolerance",
    "long-key",
    "deriv-weights-rspecifier",
    "transition-model",
    "normalization-fst-scale",
)
_END_TO_END_OPTIONS = {
    name: option for name, option in _GET_OPTIONS.items() if name not in _NOT_END_TO_END
} | {
    "num-frames": Option(_widths, "the allowed lengths of utterances, as in 150,300; -1: any (-1)"),
    "num-frames-overlap": Option(integer, "has no effect", passed=False),
}

COMMANDS = {
    "copy": Command(
        "Copy egs, share them among outputs, or change their times, context, weight or output name.",
        arguments="IN OUT [OUT ...]",
        run=partial(_call, "copy"),
        options={
            "keep-proportion": Option(real, "how many times each eg is written, on average (1)"),
            "random": Option(boolean, "pick each eg's output at random, not by turns (false)"),
            **_SRAND,
            "weights": Option(str, "table of a factor for each key's 'output'"),
            "outputs": Option(str, "table of a new name for each key's 'output'"),
            "frame-shift": Option(integer, "add this to t, except in 'ivector' (0)"),
            "left-context": Option(integer, "input frames to keep before the first output (-1: all)"),
            "right-context": Option(integer, "input frames to keep after the last output (-1: all)"),
            "frame": Option(_frame, "keep one target of a plain eg: its t, or 'random'", only="plain"),
            **_TASKS,
        },
        links=_pair("copy"),
    ),
    "shuffle": Command(
        "Write egs in a random order.",
        arguments="IN OUT",
        run=partial(_call, "shuffle"),
        options={
            **_SRAND,
            "buffer-size": Option(integer, "egs to hold for a partial shuffle (0: a whole one)"),
        },
        links=_pair("shuffle"),
    ),
    "shuffle-all": Command(
        "Shuffle the egs of many archives, which a glob may name, into --parts others.",
        arguments="IN [IN ...] OUT",
        run=_shuffle_all,
        options={**_SRAND, "memory-mb": Option(integer, "the egs that a task may hold (128)"), **_TASKS},
        links={},
    ),
    "subset": Command(
        "Write some of the egs, chosen at random.",
        arguments="IN OUT",
        run=partial(_call, "subset"),
        options={
            "n": Option(integer, "how many egs to keep (1000)"),
            **_SRAND,
            "randomize-order": Option(boolean, "shuffle the chosen egs (true)"),
        },
        links=_pair("subset"),
        succeeded=lambda summary: summary.read > 0,
    ),
    "merge": Command(
        "Merge egs of one shape into minibatches.",
        arguments="IN OUT",
        run=partial(_call, "merge"),
        options={
            "minibatch-size": Option(str, "as in 128,64 or 1:32,64 or 150=64/300=32 (chain 64, plain 256)"),
            "compress": Option(boolean, "compress the merged matrices (false)"),
            "multilingual-eg": Option(boolean, "name a chain output after the ?lang= of its key (false)"),
            **_obsolete("measure-output-frames"),
            **_obsolete("discard-partial-minibatches"),
        },
        links=_pair("merge"),
    ),
    "get": Command(
        "Cut utterances into egs: plain ones from posteriors, given --num-pdfs, or else chain ones.",
        arguments="[NORMALIZATION_FST] FEATS TARGETS OUT",
        run=_get,
        options=_GET_OPTIONS | _TASKS,
        links=_pair("get"),
    ),
    "get-e2e": Command(
        "Make an end-to-end chain eg of each utterance, from its training graph.",
        arguments="[NORMALIZATION_FST] FEATS GRAPHS TRANSITION_MODEL OUT",
        run=_get_end_to_end,
        options=_END_TO_END_OPTIONS | _TASKS,
        links={"nnet3-chain-e2e-get-egs": "chain"},
        succeeded=lambda _: True,  # As in Kaldi, whose script gives some jobs only held-out utterances.
    ),
    "normalize": Command(
        "Add the costs of the normalization graph to chain egs.",
        arguments="NORMALIZATION_FST IN OUT",
        run=partial(_make, "normalize"),
        options=_NORMALIZE_OPTIONS | _TASKS,
        links={"nnet3-chain-normalize-egs": "chain"},
    ),
    "combine": Command(
        "Mix the egs directories of N languages into one, by writing lists.",
        arguments="N DIR [DIR ...] OUT",
        run=_combine,
        options={
            "block-size": Option(integer, "consecutive egs taken from one language (256)"),
            "lang2weight": Option(lambda text: text.split(",") if text else None, "N weights, as in 0.3,0.7"),
            "stage": Option(integer, "1 leaves the training lists as they are (0)"),
            "cmd": Option(str, "a job launcher; not needed", passed=False),
        },
        links={"combine_egs.sh": "plain", "chain_combine_egs.sh": "chain"},
        succeeded=lambda _: True,
        script=True,
    ),
}

LINKS = {link: (command, kind) for command in COMMANDS.values() for link, kind in command.links.items()}
