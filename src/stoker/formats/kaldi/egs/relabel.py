"""Changes to an eg's names and times. They leave its payloads alone, so each is worked out once."""

import re
from functools import lru_cache

from stoker.core.errors import FormatError
from stoker.formats.kaldi.egs.indexes import frame_step, shift_indexes
from stoker.formats.kaldi.egs.outline import Outline, outline_of

_LANGUAGE = re.compile(rb".*\?(?:[^?]*?&)??lang=([^&?]+)(?:&[^?]*)?")


def language_of(key: bytes) -> bytes | None:
    """Return the language of a key such as `utt-0?lang=en`."""
    return found[1] if (found := _LANGUAGE.fullmatch(key)) else None


@lru_cache(1024)
def output_places(outline: Outline) -> list[int]:
    """Return the numbers of the chain outputs, or of a plain eg's Ios, that are called `output`."""
    names = [member.name for member in outline.outputs or outline.ios]
    if "output" not in names:
        raise FormatError(f"this eg has nothing called 'output', only {', '.join(names)}")
    return [i for i, name in enumerate(names) if name == "output"]


@lru_cache(4096)
def renamed(outline: Outline, name: str) -> Outline:
    """Return the outline with `output` called `name`."""
    ios, outputs = list(outline.ios), list(outline.outputs)
    for i in output_places(outline):
        if outputs:
            outputs[i] = outputs[i]._replace(name=name)
        else:
            ios[i] = ios[i]._replace(name=name)
    return outline_of(tuple(ios), tuple(outputs))


def output_shift(shift: int, step: int | None) -> int:
    """Return how far a chain output moves with a shift of the inputs: the nearest multiple of its step."""
    return step * ((2 * shift + step) // (2 * step)) if step else 0


@lru_cache(4096)
def shifted(outline: Outline, shift: int) -> Outline:
    """Return the outline `shift` frames later, except for `ivector`. Chain outputs move by whole steps."""
    ios = tuple(
        io if io.name == "ivector" else io._replace(indexes=shift_indexes(io.indexes, shift))
        for io in outline.ios
    )
    outputs = []
    for output in outline.outputs:
        move = output_shift(shift, frame_step(output.indexes))
        outputs.append(output._replace(indexes=shift_indexes(output.indexes, move)))
    return outline_of(ios, tuple(outputs))
