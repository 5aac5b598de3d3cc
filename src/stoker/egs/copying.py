"""`nnet3-copy-egs` and `nnet3-chain-copy-egs`."""

import math
from functools import lru_cache
from typing import Literal

from stoker.core.errors import FormatError
from stoker.egs import editing
from stoker.egs.draws import Rand
from stoker.egs.runs import Run, Summary, log
from stoker.formats.kaldi.cursor import float32
from stoker.formats.kaldi.egs.outline import Kind, Outline
from stoker.formats.kaldi.egs.relabel import renamed, shifted
from stoker.formats.kaldi.reading import read_float, read_token


class _Reframing:
    """Chooses an eg's frame, trims its context and shifts it, in the order that Kaldi has for its kind."""

    def __init__(
        self, rand: Rand, *, frame: int | str | None, left: int | None, right: int | None, shift: int
    ) -> None:
        self.frame, self.left, self.right, self.shift, self.rand = frame, left, right, shift, rand
        self.trims = not (frame is None and left is None and right is None)
        self.warned: set[str] = set()
        self._plan = lru_cache(4096)(self._make_plan)

    def __call__(self, outline: Outline) -> tuple[Outline | None, list[editing.RowCut]]:
        """Return an eg's new outline, or `None` if it lacks the frame, and how its payloads are to be cut."""
        frame = self.frame
        if frame == "random" and not outline.outputs:
            _, _, first, last = editing.times_of(outline)
            frame = self.rand.integer(first, last)
        return self._plan(outline, frame)

    def _make_plan(
        self, outline: Outline, frame: int | str | None
    ) -> tuple[Outline | None, list[editing.RowCut]]:
        if outline.outputs:
            if frame is not None:
                raise FormatError("a frame can be chosen only from a plain eg, and this is a chain eg")
            outline = shifted(outline, self.shift)
            if not self.trims:
                return outline, []
        first_input, last_input, first, last = editing.times_of(outline)
        if isinstance(frame, int):
            if not first <= frame <= last:
                return None, []
            first = last = frame
        left = self._context("left", self.left, first - first_input)
        right = self._context("right", self.right, last_input - last)
        outline, cuts = editing.trimmed(outline, editing.Times(first - left, last + right, first, last))
        return outline if outline.outputs else shifted(outline, self.shift), cuts

    def _context(self, side: str, wanted: int | None, present: int) -> int:
        if wanted is not None and wanted > present and side not in self.warned:
            self.warned.add(side)
            log.warning("asked for a %s context of %d, but an eg has only %d", side, wanted, present)
        return present if wanted is None else min(wanted, present)


def copy(
    source: str,
    *destinations: str,
    keep_proportion: float = 1.0,
    random: bool = False,
    srand: int = 0,
    weights: str | None = None,
    outputs: str | None = None,
    frame_shift: int = 0,
    left_context: int | None = None,
    right_context: int | None = None,
    frame: int | Literal["random"] | None = None,
    kind: Kind | None = None,
    allow_commands: bool = False,
) -> Summary:
    """Copy egs from an rspecifier to wspecifiers, by turns or at `random`, changing them on the way.

    Each eg is written `keep_proportion` times on average. `weights` and `outputs` name tables that give
    each key a factor for its `output`, and a new name for it. `frame_shift` moves an eg in time.
    `left_context` and `right_context` drop the input rows beyond them, and `frame` keeps one target of a
    plain eg. `kind` refuses egs of the other kind; `allow_commands` lets lines of an scp run commands.
    """
    proportion = float32(keep_proportion)
    if not destinations:
        raise TypeError("copy needs at least one destination")
    if not 0 <= proportion < 2**31:
        raise ValueError(f"the proportion to keep must be a number from 0, not {keep_proportion}")
    if not (frame in (None, "random") or isinstance(frame, int)):
        raise ValueError(f"the frame must be an integer or 'random', not {frame!r}")
    rand = Rand(srand)
    copies = math.floor(proportion)
    chance_of_more = proportion - copies
    left, right = (None if context == -1 else context for context in (left_context, right_context))
    framing = _Reframing(rand, frame=frame, left=left, right=right, shift=frame_shift)
    reframes = framing.trims or frame_shift != 0
    with Run(*destinations, allow_commands=allow_commands) as run:
        weight_of = run.look_up(weights, read_float) if weights else None
        name_of = run.look_up(outputs, read_token) if outputs else None
        summary, writers, egs = run.summary, run.writers, run.egs(source, kind)
        trimmer = editing.Trimmer()
        for key, eg in egs:
            summary.read += 1
            count = copies + rand.chance(chance_of_more) if chance_of_more else copies
            weight = weight_of.get(key) if weight_of else 1.0
            if weight is None:
                summary.skip(key, "not in the table of weights")
                continue
            name = name_of.get(key) if name_of else ""
            if name is None:
                summary.skip(key, "not in the table of outputs")
                continue
            for _ in range(count):
                writer = writers[(rand() if random else summary.written) % len(writers)]
                try:
                    whole, payloads = editing.weigh(eg, weight) if weight_of else eg
                    outline, cuts = framing(whole) if reframes else (whole, [])
                    if outline is None:
                        summary.skipped[f"without the frame {frame}"] += 1
                        continue
                    edited = renamed(outline, name) if name else outline, payloads
                except FormatError as error:
                    raise egs.locate(error, key) from None
                if framing.trims:
                    trimmer.write(writer, key, edited, cuts)
                else:
                    writer.write(key, edited)
                summary.written += 1
        trimmer.flush()
    return summary.finish()
