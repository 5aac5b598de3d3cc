"""The transition model at the start of a `.mdl` file, which gives transition ids their meaning."""

import os
import re
import struct
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stoker.core.arrays import Ints
from stoker.core.errors import FormatError
from stoker.formats.kaldi.inputs import blocks_from
from stoker.io.files import PathLike
from stoker.io.lines import mark_size

MOST_MODEL_BYTES = 1 << 28  # Of the transition model alone; the network after it is not read.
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
    name, data = os.fspath(name), bytearray()
    for block in blocks_from(name):
        data += block
        end = _END.search(data, max(len(data) - len(block) - 16, 0))
        if end or b"<TransitionModel>" not in data[:4096] or len(data) > MOST_MODEL_BYTES:
            break
    start = mark_size(data, name)
    try:
        text = bytes(data[start : end.start()] if data and end else b"")
        return _number_transitions(*(_parse_binary(text) if text.startswith(b"\0B") else _parse_text(text)))
    except (ValueError, IndexError, KeyError, OverflowError, struct.error):
        problem = "this does not start with a whole Kaldi transition model. Give a file such as final.mdl."
        raise FormatError(problem, file=name) from None


def _parse_text(data: bytes) -> tuple[_Topology, Ints]:
    topology_text, _, rest = data.decode().partition("</Topology>")
    topology = {}
    for entry in topology_text.split("<TopologyEntry>")[1:]:
        phones = entry.partition("<ForPhones>")[2].partition("</ForPhones>")[0].split()
        states = [
            list(map(int, re.findall(r"<Transition>\s+(\d+)", part))) for part in entry.split("<State>")[1:]
        ]
        topology.update(dict.fromkeys(map(int, phones), states))
    token, count, *numbers = rest.split()
    return topology, np.array(numbers, np.int64).reshape(int(count), {"<Triples>": 3, "<Tuples>": 4}[token])


def _parse_binary(data: bytes) -> tuple[_Topology, Ints]:
    at = data.index(b"<Topology> ") + len(b"<Topology> ")

    def number() -> int:
        """Read an integer, or pass over a float."""
        nonlocal at
        size, value = struct.unpack_from("<Bi", data, at)
        if size not in (4, 8):
            raise ValueError
        at += 1 + size
        return int(value)

    def numbers() -> list[int]:
        nonlocal at
        count = max(number(), 0)
        values = np.frombuffer(data, "<i4", count, at)
        at += values.nbytes
        return [int(value) for value in values]

    def state(classes: int) -> list[int]:
        for _ in range(classes):
            number()
        return [(number(), number())[0] for _ in range(number())]

    phones, entry_of_phone, count = numbers(), numbers(), number()
    classes, count = (2, number()) if count == -1 else (1, count)
    entries = [[state(classes) for _ in range(number())] for _ in range(count)]
    _, token, _ = data[at : at + 32].split(b" ", 2)
    at += len(b"</Topology> ") + len(token) + 1
    width = {b"<Triples>": 3, b"<Tuples>": 4}[token]
    shape = number(), width
    tuples = np.frombuffer(data, [("size", "u1"), ("value", "<i4")], offset=at)["value"].reshape(shape)
    return {phone: entries[entry_of_phone[phone]] for phone in phones}, tuples.astype(np.int64)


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
