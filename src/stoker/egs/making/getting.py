"""`nnet3-get-egs` and `nnet3-chain-get-egs`."""

import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing

from stoker.egs.making.blocks import Block, write_blocks
from stoker.egs.making.cutting import Contexts, Cutter
from stoker.egs.making.utterances import Inputs, Utterances
from stoker.egs.summary import Summary, log
from stoker.formats.kaldi.egs.writer import open_writers
from stoker.plan.splitting import MOST_FRAMES, Splitter

_MOST_CONTEXT = 1 << 16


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
    """
    if num_pdfs is not None and not 0 < num_pdfs < 2**31:
        raise ValueError(f"the number of pdfs must be positive, not {num_pdfs}")
    if num_pdfs and (normalization_fst or transition_model or deriv_weights_rspecifier):
        raise ValueError(
            "a normalization graph, a transition model and derivative weights are for chain egs only"
        )
    if normalization_fst and not 0 < normalization_fst_scale < math.inf:
        raise ValueError(f"the normalization graph's scale must be above 0, not {normalization_fst_scale}")
    if not (0 < frame_subsampling_factor <= MOST_FRAMES and online_ivector_period > 0):
        raise ValueError("the frame subsampling factor and the ivector period must be positive")
    contexts = Contexts(
        left_context,
        right_context,
        left_context if left_context_initial is None else left_context_initial,
        right_context if right_context_final is None else right_context_final,
    )
    if not 0 <= min(contexts) <= max(contexts) <= _MOST_CONTEXT:
        raise ValueError(f"a context must be from 0 to {_MOST_CONTEXT:,} frames")
    splitter = _splitter(num_frames, num_frames_overlap, frame_subsampling_factor)
    inputs = Inputs(
        features,
        targets,
        online_ivectors,
        deriv_weights_rspecifier,
        num_pdfs,
        subsampling=frame_subsampling_factor,
        shortest=min(splitter.widths) if splitter else frame_subsampling_factor,
        ivector_period=online_ivector_period,
        ivector_tolerance=length_tolerance,
        target_tolerance=targets_length_tolerance if num_pdfs else supervision_length_tolerance,
        allow_commands=allow_commands,
    )
    cutter = Cutter(inputs, splitter, contexts, compress=compress, long_key=long_key, seed=srand)
    summary, finisher, most_egs = Summary(), None, 1 << 16
    if normalization_fst or transition_model:
        from stoker.egs.making.finishing import Finisher
        from stoker.egs.making.recipes import GRAPHS_PER_TASK

        finisher, most_egs = (
            Finisher(normalization_fst, normalization_fst_scale, transition_model, srand),
            GRAPHS_PER_TASK,
        )
    with ExitStack() as stack:
        [writer] = stack.enter_context(open_writers([destination], summary.skipped))
        batches = Utterances(stack, inputs, summary).batches()
        blocks: Iterable[Block] = (block for batch in batches for block in cutter.blocks(batch, most_egs))
        if finisher:
            blocks = stack.enter_context(closing(finisher.finished(blocks, processes, summary)))
        summary.written = write_blocks(blocks, writer)
    return summary.finish()


def _splitter(num_frames: int | Sequence[int] | None, overlap: int, factor: int) -> Splitter | None:
    if num_frames is None:
        return None
    widths = list(num_frames) if isinstance(num_frames, Iterable) else [num_frames]
    splitter = Splitter(widths, overlap=overlap, subsampling=factor)
    if splitter.widths != widths:
        log.info("rounding the widths up to multiples of %d: %s", factor, splitter.widths)
    return splitter
