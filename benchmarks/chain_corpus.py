"""A seeded corpus with all that Kaldi's egs are made from.

Phone `p` has the pdf `2p` on its first output frame and `2p + 1` on the rest, as in Kaldi's chain topology.
"""

import struct
from contextlib import ExitStack

import numpy as np

from stoker.formats.kaldi import compression
from stoker.formats.kaldi.egs.graphs import store_graph

SUBSAMPLING, IVECTOR_PERIOD = 3, 10
TABLES = ("fm", "cm", "cm2", "cm3", "ivectors", "hard", "soft", "weights", "supervision")


def cell(value):
    return struct.pack("<Bi" if isinstance(value, int) else "<Bf", 4, value)


def matrix(values, kind=None):
    if kind is None:
        return b"FM " + cell(values.shape[0]) + cell(values.shape[1]) + values.astype("<f4").tobytes()
    return compression.TOKENS[kind] + b" " + compression.encode(values, kind)[1].tobytes()


def posterior(frames):
    rows = (
        cell(len(frame)) + b"".join(cell(pdf) + cell(weight) for pdf, weight in frame) for frame in frames
    )
    return cell(len(frames)) + b"".join(rows)


def supervision(arcs, frames, label_dim, weight=1.0):
    """Return a supervision from (source, target, label, cost) arcs. States without arcs are final."""
    sources, targets, labels, costs = map(np.array, zip(*arcs, strict=True))
    finals = np.where(np.isin(np.arange(targets.max() + 1), sources), np.inf, 0)
    sizes = b"<NumSequences> %s<FramesPerSeq> %s<LabelDim> %s" % (cell(1), cell(frames), cell(label_dim))
    graph = store_graph(0, sources, targets, labels, costs, finals)
    return b"<Supervision> <Weight> %s%s<End2End> F%s</Supervision> " % (cell(weight), sizes, graph)


def lattice(rng, frames, phones):
    """Return arcs (source, target, pdf + 1, cost) of random phones, which may be two frames off."""
    begins = np.flatnonzero(np.append(True, rng.random_sample(frames - 1) < 0.4)).tolist()
    rivals = [rng.choice(phones, 1 + (rng.random_sample() < 0.15), replace=False).tolist() for _ in begins]
    arcs, layer, count = [], {(-1, 0): 0}, 1
    for time in range(frames):
        following = {}
        for (place, phone), state in layer.items():
            steps = []
            if place >= 0 and (place + 1 == len(begins) or time < begins[place + 1] + 2):
                steps.append((place, phone, 2 * phone + 2, 0.0))
            if place + 1 < len(begins) and time >= begins[place + 1] - 2:
                steps += [(place + 1, p, 2 * p + 1, 0.75 * i) for i, p in enumerate(rivals[place + 1])]
            for to, its_phone, label, cost in steps:
                if len(begins) - to <= frames - time:
                    arcs.append(
                        (state, following.setdefault((to, its_phone), count + len(following)), label, cost)
                    )
        layer, count = following, count + len(following)
    return arcs


def normalization_arcs(rng, phones):
    """Return each state's arcs (label, cost, target) in a phone language model that may start anywhere."""
    states = []
    for state in range(2 * phones):  # A phone, and whether the one before it was odd.
        phone, costs = state // 2, rng.uniform(1, 6, phones).tolist()
        arcs = [(2 * p + 1, costs[p], 1 + 2 * p + phone % 2) for p in range(phones)]
        states.append(sorted([*arcs, (2 * phone + 2, rng.uniform(0.3, 1), 1 + state)]))
    starts = [(2 * (s // 2) + i, rng.uniform(3, 7), 1 + s) for s in range(2 * phones) for i in (1, 2)]
    return [sorted(starts), *states]


def vector_graph(states):
    """Return the file of a graph in which every state is final."""
    parts = [
        struct.pack("<ii6si8siiQqqq", 2125659606, 6, b"vector", 8, b"standard", 2, 0, 3, 0, len(states), 0)
    ]
    for arcs in states:
        parts += [struct.pack("<fq", 0, len(arcs)), *(struct.pack("<iifi", arc[0], *arc) for arc in arcs)]
    return b"".join(parts)


def transition_model(phones):
    return f"""<TransitionModel> <Topology> <TopologyEntry>
<ForPhones> {" ".join(str(p + 1) for p in range(phones))} </ForPhones>
<State> 0 <ForwardPdfClass> 0 <SelfLoopPdfClass> 1 <Transition> 1 0.5 <Transition> 0 0.5 </State>
<State> 1 </State> </TopologyEntry> </Topology>
<Tuples> {phones} {" ".join(f"{p + 1} 0 {2 * p} {2 * p + 1}" for p in range(phones))} </Tuples>
<LogProbs> [ 0 {"-0.6931472 " * 2 * phones}] </LogProbs> </TransitionModel>
"""


def utterance(rng, frames, phones, dim):
    """Return an utterance's record in each table. With this model, a pdf's transition id is its label."""
    feats, outputs = rng.normal(size=(frames, dim)).astype(np.float32), -(-frames // SUBSAMPLING)
    pdfs, shares = rng.randint(2 * phones, size=(frames, 3)).tolist(), rng.randint(4, size=(frames, 3)) / 7
    return {
        "fm": matrix(feats),
        **{token.decode().lower(): matrix(feats, kind) for token, kind in compression.KINDS.items()},
        "ivectors": matrix(rng.normal(size=(-(-frames // IVECTOR_PERIOD), 4)), compression.CM2),
        "hard": posterior([[(row[0], 1.0)] for row in pdfs]),
        "soft": posterior([list(zip(*row, strict=True)) for row in zip(pdfs, shares.tolist(), strict=True)]),
        "weights": b"FV " + cell(outputs) + rng.random_sample(outputs).astype("<f4").tobytes(),
        "supervision": supervision(lattice(rng, outputs, phones), outputs, 2 * phones),
    }


def write_corpus(folder, lengths, *, phones, dim, copies=1, tables=TABLES):
    """Write `NAME.ark` and `NAME.scp` for each table, `normalization.fst` and `final.mdl`."""
    rng = np.random.RandomState(0)  # Its numbers never change, so tests can keep what Kaldi made of them.
    (folder / "normalization.fst").write_bytes(vector_graph(normalization_arcs(rng, phones)))
    (folder / "final.mdl").write_text(transition_model(phones))
    utterances = [utterance(rng, length, phones, dim) for length in lengths]
    for name in tables:
        with ExitStack() as stack:
            archive = stack.enter_context(open(folder / f"{name}.ark", "wb"))
            script = stack.enter_context(open(folder / f"{name}.scp", "w"))
            for i, records in enumerate(utterances * copies):
                archive.write(b"u%06d " % i)
                script.write(f"u{i:06d} {archive.name}:{archive.tell()}\n")
                archive.write(b"\0B" + records[name])
