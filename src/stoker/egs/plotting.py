"""A picture of one eg: its features, what it is trained towards, and how strongly, on one time axis."""

import os
from typing import Any

import numpy as np

from stoker.core.arrays import Array
from stoker.core.extras import needs_extra
from stoker.egs.examples import ChainOutput, Example, Graph, Io
from stoker.egs.explaining import features_and_output, labels_whole_chunk
from stoker.io.output import open_output

_MOST_LABELLED_PDFS = 45


def _through_epsilons(states: Array, sources: Array, targets: Array) -> Array:
    while (new := states[sources] & ~states[targets]).any():
        states[targets[new]] = True
    return states


def allowed_pdfs(graph: Graph, frames: int, *, whole: bool = True) -> list[Array]:
    """Return for each frame the pdfs on some path of the graph, which ends after `frames` if `whole`."""
    free = graph.labels == 0
    epsilons = graph.sources[free], graph.targets[free]
    sources, targets, labels = graph.sources[~free], graph.targets[~free], graph.labels[~free]

    def marked(states: Array | list[int]) -> Array:
        return np.isin(np.arange(len(graph.final_costs)), states)

    reached = [_through_epsilons(marked([graph.start]), *epsilons)]
    for _ in range(frames - 1):
        reached.append(_through_epsilons(marked(targets[reached[-1][sources]]), *epsilons))
    useful, pdfs = np.isfinite(graph.final_costs) | (not whole), []
    for before in reversed(reached):
        taken = before[sources] & _through_epsilons(useful, *epsilons[::-1])[targets]
        pdfs.append(np.unique(labels[taken]) - 1)
        useful = marked(sources[taken])
    return pdfs[::-1]


def _first_sequence(member: Io | ChainOutput) -> tuple[Array, Array]:
    """Return the rows of the first sequence, and their t."""
    rows = np.flatnonzero(member.indexes[:, 0] == member.indexes[0, 0])
    return rows, member.indexes[rows, 1]


def _draw_matrix(axes: Any, matrix: Array, times: Array) -> None:
    step = times[1] - times[0] if len(times) > 1 else 1
    spread = matrix.std(axis=0)  # Without this, the energy would take all the contrast.
    scaled = (matrix - matrix.mean(axis=0)) / np.where(spread > 0, spread, 1)
    extent = times[0] - step / 2, times[-1] + step / 2, -0.5, matrix.shape[1] - 0.5
    axes.imshow(
        scaled.T, origin="lower", aspect="auto", interpolation="nearest", extent=extent, vmin=-3, vmax=3
    )


def _draw_pdfs(axes: Any, pdfs: list[Array], shares: Array | float, times: Array, step: int) -> None:
    """Give each pdf a line, in the order in which they first occur, so that a path runs up the picture."""
    every = np.concatenate(pdfs).tolist()
    lines = {pdf: line for line, pdf in enumerate(dict.fromkeys(every))}
    starts = np.repeat(times, [len(frame) for frame in pdfs]) - 0.5
    axes.barh([lines[pdf] for pdf in every], step * 0.9, 0.8 * shares, starts)
    gap = len(lines) // _MOST_LABELLED_PDFS + 1
    axes.set_yticks(range(0, len(lines), gap), list(lines)[::gap], fontsize=7)
    axes.set_ylabel("pdf, in order of appearance")
    axes.grid(axis="y", alpha=0.2)


def _draw_output(middle: Any, bottom: Any, output: Io | ChainOutput, step: int) -> None:
    rows, times = _first_sequence(output)
    if isinstance(output, ChainOutput):
        whole = output.end_to_end or output.num_sequences == 1
        _draw_pdfs(middle, allowed_pdfs(output.graphs[0], len(rows), whole=whole), 1.0, times, step)
        weights = np.ones(len(rows)) if output.deriv_weights is None else output.deriv_weights[rows]
        titles = (
            "the pdfs allowed at each frame",
            f"Derivative weights (the eg's own weight is {output.weight:g})",
        )
    elif hasattr(output.matrix, "tocsr"):
        targets = output.matrix[rows]
        pdfs = np.split(targets.indices, targets.indptr[1:-1])
        _draw_pdfs(middle, pdfs, targets.data / targets.data.max(initial=1e-30), times, step)
        weights = targets.sum(axis=1)
        titles = (
            "the targets of each frame, as thick as their share",
            "Weights: the sum of each frame's targets",
        )
    else:
        _draw_matrix(middle, output.dense()[rows], times)
        weights, titles = np.ones(len(rows)), ("dense targets", "Weights")
    middle.set_title(f"{output.name}: {titles[0]}", loc="left", parse_math=False)
    bottom.bar(times - 0.5, weights, step * 0.9, align="edge")
    bottom.set_title(titles[1], loc="left")


def plot(example: Example, path: str | os.PathLike[str]) -> None:
    """Draw an eg, or the first sequence of a merged one, into a file whose extension names its format."""
    with needs_extra("plot"):
        from matplotlib.figure import Figure

    features, output = features_and_output(example)
    if output is None or not (len(output.indexes) and len(features.indexes)):
        raise ValueError(f"the eg {example.key!r} needs an input and an output to be drawn")
    figure = Figure(figsize=(11, 9), layout="constrained")
    if isinstance(output, Io) and labels_whole_chunk(example):
        _draw_chunk(figure, features, output)
    else:
        _draw_frames(figure, features, output)
    figure.suptitle(example.key, parse_math=False)
    with open_output(path) as file:
        figure.savefig(file, format=os.path.splitext(path)[1][1:] or "png", dpi=110)


def _draw_chunk(figure: Any, features: Io, output: Io) -> None:
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(8, 1))
    (rows, times), labels = _first_sequence(features), output.dense()[0]
    _draw_matrix(top, features.dense()[rows], times)
    top.set_title(f"{features.name}: features, each standardized", loc="left", parse_math=False)
    bottom.barh(0, len(times), left=times[0] - 0.5, alpha=0.3)
    bottom.text(times.mean(), 0, f"label {labels.argmax()} of {len(labels):,}", ha="center", va="center")
    bottom.set_title(f"{output.name}: one label for the whole chunk (x-vector)", loc="left", parse_math=False)
    bottom.set(yticks=[], xlabel="t, in input frames")


def _draw_frames(figure: Any, features: Io, output: Io | ChainOutput) -> None:
    top, middle, bottom = figure.subplots(3, sharex=True, height_ratios=(3, 5, 1))
    (rows, times), (_, output_times) = _first_sequence(features), _first_sequence(output)
    step = int(output_times[1] - output_times[0]) if len(output_times) > 1 else 1
    _draw_matrix(top, features.dense()[rows], times)
    _draw_output(middle, bottom, output, step)
    contexts = {"left": (times[0], output_times[0]), "right": (output_times[-1] + step, times[-1] + 1)}
    for side, (first, stop) in contexts.items():
        if first < stop:
            top.axvspan(first - 0.5, stop - 0.5, color="white", alpha=0.5, linewidth=0)
            for axes in (middle, bottom):
                axes.axvspan(first - 0.5, stop - 0.5, color="0.92", linewidth=0)
            place = {"ha": "center", "va": "center", "transform": middle.get_xaxis_transform()}
            middle.text((first + stop - 1) / 2, 0.5, f"{side}\ncontext\n{stop - first}", **place)
    top.set_title(f"{features.name}: features, each standardized", loc="left", parse_math=False)
    top.set(ylabel="column", xlim=(times[0] - 0.5, times[-1] + 0.5))
    bottom.set_xlabel("t, in input frames")
