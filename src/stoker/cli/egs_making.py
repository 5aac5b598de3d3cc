"""The options of `stoker egs get` and `normalize`."""

from stoker.cli.egs_options import Option, boolean, integer, real

MOST_PROCESSES = 4  # By default. Recipes run many of these commands side by side.


def _widths(text: str) -> list[int] | None:
    return None if text == "-1" else [integer(width) for width in text.split(",")]


def _edge_context(text: str) -> int | None:
    return None if integer(text) < 0 else integer(text)


def _chain(option: Option) -> Option:
    return option._replace(only="chain")


NORMALIZE_OPTIONS = {
    "normalization-fst-scale": Option(real, "multiplies the costs of the normalization graph (1)"),
    "processes": Option(integer, f"how many work on graphs (the cores, up to {MOST_PROCESSES})"),
}
GET_OPTIONS = {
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
    **{name: _chain(option) for name, option in NORMALIZE_OPTIONS.items()},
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
END_TO_END_OPTIONS = {name: option for name, option in GET_OPTIONS.items() if name not in _NOT_END_TO_END} | {
    "num-frames": Option(_widths, "the allowed lengths of utterances, as in 150,300; -1: any (-1)"),
    "num-frames-overlap": Option(integer, "has no effect", passed=False),
}
