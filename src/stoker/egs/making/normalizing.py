"""`nnet3-chain-normalize-egs`."""

import itertools
import math
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

from stoker.core.errors import FormatError
from stoker.egs.making.recipes import GRAPHS_PER_TASK, Given, Recipe, read_normalization
from stoker.egs.making.workers import made_in_order
from stoker.egs.runs import Run, Summary, log
from stoker.formats.kaldi.egs.outline import GRAPH_HEADER, GRAPHS, Eg
from stoker.formats.kaldi.reading import TableReader
from stoker.formats.kaldi.specifiers import decode_name

_HAS_EPSILONS = 1 << 22  # Among a graph's properties.


class _Waiting(NamedTuple):
    key: bytes
    eg: Eg
    file: str
    byte: int


def normalize(
    normalization_fst: str,
    source: str,
    destination: str,
    *,
    normalization_fst_scale: float = 1.0,
    processes: int = 1,
    allow_commands: bool = False,
) -> Summary:
    """Copy chain egs from an rspecifier to a wspecifier, adding the normalization graph's costs to theirs.

    An eg that has no path left is dropped. The result is the same for any number of `processes`.
    `allow_commands` lets lines of an scp run commands.
    """
    if not 0 <= normalization_fst_scale < math.inf:
        raise ValueError(f"the normalization graph's scale must be 0 or more, not {normalization_fst_scale}")
    with Run(destination, allow_commands=allow_commands) as run:
        recipe = Recipe(read_normalization(run.file(normalization_fst), normalization_fst_scale))
        summary, [writer] = run.summary, run.writers
        results = run.enter_context(
            closing(made_in_order(recipe, _tasks(run.egs(source, "chain")), processes))
        )
        for waiting, made in results:
            for (key, (outline, payloads), file, byte), result in zip(waiting, made, strict=True):
                summary.read += 1
                if result.damage:
                    raise FormatError(result.damage.problem, file=file, byte=byte, key=decode_name(key))
                if result.dropped:
                    summary.skip(key, result.dropped)
                    continue
                at = outline.first_payload(0) + GRAPHS
                writer.write(key, (outline, [*payloads[:at], result.stored, *payloads[at + 1 :]]))
                summary.written += 1
    return summary.finish()


def _tasks(egs: TableReader[Eg]) -> Iterator[tuple[list[_Waiting], list[Given]]]:
    records, warned = iter(egs), False
    while True:
        waiting, task = [], []
        for key, eg in itertools.islice(records, GRAPHS_PER_TASK):
            outline, payloads = eg
            if len(outline.outputs) != 1:
                problem = f"normalizing needs egs with one output, but this one has {len(outline.outputs)}"
                raise egs.locate(FormatError(problem), key)
            [output] = outline.outputs
            graphs = Given(
                bytes(payloads[outline.first_payload(0) + GRAPHS]), output.graph_count, output.end_to_end
            )
            if not (
                warned or graphs.end_to_end or GRAPH_HEADER.unpack_from(graphs.stored)[1] & _HAS_EPSILONS
            ):
                warned = True
                log.warning(
                    "the eg %s has no epsilons, so it looks normalized already; "
                    "normalizing twice spoils the objective",
                    decode_name(key),
                )
            waiting.append(_Waiting(key, eg, *egs.place))
            task.append(graphs)
        if not task:
            return
        yield waiting, task
