"""Passing the graphs of chain egs through a recipe: `nnet3-chain-normalize-egs`, and the last step of `get`."""

import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import closing

from stoker.core.threads import map_ordered
from stoker.egs.making.recipes import GraphRecipe, PlacedEg
from stoker.egs.runs import Run, Summary, log
from stoker.formats.kaldi.egs.outline import GRAPH_HEADER, GRAPHS, Eg
from stoker.formats.kaldi.reading import TableReader
from stoker.formats.kaldi.specifiers import decode_name
from stoker.jobs.executors import executor_for

EGS_PER_TASK = 256

_FEW_TASKS = 8  # Up to this many are done sooner than processes start.
_HAS_EPSILONS = 1 << 22  # Among a graph's properties.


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
        recipe = GraphRecipe(run.file(normalization_fst), normalization_fst_scale)
        write_remade(_counted(run.egs(source, "chain"), run.summary), recipe, run, processes)
    return run.summary.finish()


def _counted(egs: TableReader[Eg], summary: Summary) -> Iterator[PlacedEg]:
    warned = False
    for key, eg in egs:
        summary.read += 1
        _, properties, *_ = GRAPH_HEADER.unpack_from(eg[1][eg[0].first_payload(0) + GRAPHS])
        if not (warned or eg[0].outputs[0].end_to_end or properties & _HAS_EPSILONS):
            warned = True
            log.warning(
                "the eg %s has no epsilons, so it looks normalized already; "
                "normalizing twice spoils the objective",
                decode_name(key),
            )
        yield PlacedEg(key, eg, *egs.place)


def write_remade(egs: Iterable[PlacedEg], recipe: GraphRecipe, run: Run, processes: int) -> None:
    """Write what a recipe makes of egs. Its kernels are so short that threads would queue for the GIL."""
    rest = iter(egs)
    tasks = iter(lambda: list(itertools.islice(rest, EGS_PER_TASK)), [])
    first = list(itertools.islice(tasks, _FEW_TASKS + 1 if processes > 1 else 0))
    with (
        executor_for(processes if len(first) > _FEW_TASKS else 1, None) as pool,
        closing(map_ordered(recipe, itertools.chain(first, tasks), pool, ahead=3 * processes)) as results,
    ):
        for key, made in itertools.chain.from_iterable(results):
            if isinstance(made, str):
                run.summary.skip(key, made)
            else:
                run.writers[0].write(key, made)
                run.summary.written += 1
