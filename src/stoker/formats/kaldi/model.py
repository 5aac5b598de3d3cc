"""The transition model at the start of a `.mdl` file, which gives transition ids their meaning."""

import os
import re
from array import array
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stoker.core.arrays import Ints
from stoker.core.errors import FormatError
from stoker.formats.kaldi.cursor import Cursor, open_cursor
from stoker.formats.kaldi.inputs import place_of
from stoker.io.files import PathLike
from stoker.io.lines import mark_size

MOST_TRANSITIONS = 1 << 26

_END = re.compile(rb"</(Tuples|Triples)>")
_Topology = dict[int, list[list[int]]]  # For each phone and state, the targets of its transitions.


@dataclass(frozen=True, eq=False)
class TransitionModel:
    """Arrays indexed by transition id. Ids count from 1, so entry 0 is -1 or false."""

    pdfs: Ints
    tuples: Ints  # The number of each id's (phone, state, pdfs) tuple, from 0.
    self_loops: NDArray[np.bool_]
    pdf_count: int


def read_transition_model(name: PathLike) -> TransitionModel:
    """Return the model in a file or pipe, text or binary."""
    with open_cursor(place_of(os.fspath(name))) as cursor:
        start = mark_size(cursor.peek(3), cursor.name)
        cursor.at += start
        try:
            cursor.begin_object()
            cursor.expect("<TransitionModel>")
            if cursor.text:
                return _number_transitions(*_parse_text(cursor.until(_END, "the model")))
            return _number_transitions(*_parse_binary(cursor))
        except (FormatError, ValueError, IndexError, KeyError, OverflowError):
            problem = (
                "this does not start with a whole Kaldi transition model. Give a file such as final.mdl."
            )
            raise FormatError(problem, file=cursor.name) from None


def _parse_text(data: bytes) -> tuple[_Topology, Ints]:
    topology_text, _, rest = data.decode().partition("</Topology>")
    topology = {}
    for entry in topology_text.split("<TopologyEntry>")[1:]:
        phones = entry.partition("<ForPhones>")[2].partition("</ForPhones>")[0].split()
        states = [
            list(map(int, re.findall(r"<Transition>\s+(\d+)", state))) for state in entry.split("<State>")[1:]
        ]
        topology.update(dict.fromkeys(map(int, phones), states))
    token, count, *numbers = rest.split()
    return topology, np.array(numbers, np.int64).reshape(int(count), {"<Triples>": 3, "<Tuples>": 4}[token])


def _parse_binary(cursor: Cursor) -> tuple[_Topology, Ints]:
    def number() -> int:
        return cursor.integer("a number", -1)

    def numbers() -> list[int]:
        return array("i", cursor.take(4 * number(), "numbers")).tolist()

    def state(classes: int) -> list[int]:
        cursor.take(5 * classes, "classes")
        return [(number(), cursor.real("a probability"))[0] for _ in range(number())]

    cursor.expect("<Topology>")
    phones, entry_of_phone, count = numbers(), numbers(), number()
    classes, count = (2, number()) if count == -1 else (1, count)
    entries = [[state(classes) for _ in range(number())] for _ in range(count)]
    cursor.expect("</Topology>")
    width = {b"<Triples>": 3, b"<Tuples>": 4}[cursor.word()]
    cells = np.frombuffer(cursor.take(5 * width * number(), "tuples"), [("size", "u1"), ("value", "<i4")])
    tuples = cells["value"].reshape(-1, width).astype(np.int64)
    return {phone: entries[entry_of_phone[phone]] for phone in phones}, tuples


def _number_transitions(topology: _Topology, tuples: Ints) -> TransitionModel:
    targets = [topology[phone][state] for phone, state in tuples[:, :2].tolist()]
    if not 0 <= tuples.min() <= tuples.max() < 2**31 or sum(map(len, targets)) > MOST_TRANSITIONS:
        raise ValueError
    owners = np.repeat(np.arange(len(tuples)), [len(each) for each in targets])
    loops = np.array([target for each in targets for target in each]) == tuples[owners, 1]
    pdfs = np.where(loops, tuples[owners, -1], tuples[owners, 2])
    return TransitionModel(
        np.append(-1, pdfs), np.append(-1, owners), np.append(False, loops), int(tuples[:, 2:].max()) + 1
    )
