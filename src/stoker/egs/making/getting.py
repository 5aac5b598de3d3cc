"""`nnet3-get-egs`, `nnet3-chain-get-egs` and `nnet3-chain-e2e-get-egs`."""

import math
from collections.abc import Iterable, Sequence

from stoker.egs.making.blocks import write_blocks
from stoker.egs.making.cutting import Contexts, Cutter
from stoker.egs.making.normalizing import GraphRecipe, PlacedEg, write_remade
from stoker.egs.making.utterances import Inputs, Utterances, WholeUtterances
from stoker.egs.runs import Run, Summary, log
from stoker.formats.kaldi.model import read_transition_model
from stoker.plan.splitting import MOST_FRAMES, Splitter


def get(
    features: str,
    targets: str,
    destination: str,
    *,
    num_pdfs: int | None = None,
    num_frames: int | Sequence[int] | None = 1,
    num_frames_overlap: int = 0,
    frame_subsampling_factor: int = 1,
    left_context: int = 0,
    right_context: int = 0,
    left_context_initial: int | None = None,
    right_context_final: int | None = None,
    compress: bool = True,
    online_ivectors: str | None = None,
    online_ivector_period: int = 1,
    length_tolerance: int = 100,
    targets_length_tolerance: int = 2,
    supervision_length_tolerance: int = 1,
    deriv_weights_rspecifier: str | None = None,
    normalization_fst: str | None = None,
    normalization_fst_scale: float = 1.0,
    transition_model: str | None = None,
    end_to_end: bool = False,
    long_key: bool = False,
    srand: int = 0,
    processes: int = 1,
    allow_commands: bool = False,
) -> Summary:
    """Cut utterances into egs: plain ones from posteriors if `num_pdfs` is given, else chain ones.

    `features` and `targets` are rspecifiers, and `destination` is a wspecifier. The options are Kaldi's;
    `num_frames=None` makes one eg of each utterance. `processes` share the work on graphs, with the same
    result for any number. `allow_commands` lets lines of an scp run commands. The summary's `read` counts
    utterances, and its `written` egs.

    With `end_to_end`, `targets` are training graphs of `transition_model`, and each makes one eg. An utterance
    is brought to the nearest of the lengths `num_frames`, which may be four frames away.
    """
    if num_pdfs is not None and not 0 < num_pdfs < 2**31:
        raise ValueError(f"the number of pdfs must be positive, not {num_pdfs}")
    if num_pdfs and (normalization_fst or transition_model or deriv_weights_rspecifier):
        raise ValueError(
            "a normalization graph, a transition model and derivative weights are for chain egs only"
        )
    if end_to_end and (not transition_model or deriv_weights_rspecifier):
        raise ValueError("end-to-end egs need a transition model, and take no derivative weights")
    if normalization_fst and not 0 < normalization_fst_scale < math.inf:
        raise ValueError(f"the normalization graph's scale must be above 0, not {normalization_fst_scale}")
    contexts = Contexts.of(left_context, right_context, left_context_initial, right_context_final)
    widths = _widths(num_frames, frame_subsampling_factor, online_ivector_period)
    splitter = None
    if widths is not None and not end_to_end:
        splitter = Splitter(widths, overlap=num_frames_overlap, subsampling=frame_subsampling_factor)
    inputs = Inputs(
        features,
        targets,
        online_ivectors,
        subsampling=frame_subsampling_factor,
        ivector_period=online_ivector_period,
        ivector_tolerance=length_tolerance,
        deriv_weights=deriv_weights_rspecifier,
        num_pdfs=num_pdfs,
        shortest=min(widths or [frame_subsampling_factor]),
        target_tolerance=targets_length_tolerance if num_pdfs else supervision_length_tolerance,
        end_to_end=end_to_end,
    )
    cutter = Cutter(inputs, splitter, contexts, compress=compress, long_key=long_key, seed=srand)
    with Run(destination, allow_commands=allow_commands) as run:
        graph, model = (name and run.file(name) for name in (normalization_fst, transition_model))
        utterances: Utterances
        if model and end_to_end:
            utterances, model = WholeUtterances(run, inputs, read_transition_model(model), widths), None
        else:
            utterances = Utterances(run, inputs)
        blocks = (block for batch in utterances.batches() for block in cutter.blocks(batch))
        if graph or model:
            recipe = GraphRecipe(graph or None, normalization_fst_scale, model=model, seed=srand)
            write_remade((PlacedEg(*eg) for block in blocks for eg in block.egs()), recipe, run, processes)
        else:
            run.summary.written = write_blocks(blocks, run.writers[0])
    cutter.log_totals()
    return run.summary.finish()


def _widths(num_frames: int | Sequence[int] | None, factor: int, ivector_period: int) -> list[int] | None:
    if not (0 < factor <= MOST_FRAMES and ivector_period > 0):
        raise ValueError("the frame subsampling factor and the ivector period must be positive")
    if num_frames is None:
        return None
    given = list(num_frames) if isinstance(num_frames, Iterable) else [num_frames]
    if not 0 < min(given, default=0) <= max(given, default=0) <= MOST_FRAMES:
        raise ValueError(f"expected widths from 1 to {MOST_FRAMES:,}; got {given}")
    if (widths := [-(-width // factor) * factor for width in given]) != given:
        log.info("rounding the widths up to multiples of %d: %s", factor, widths)
    return widths
