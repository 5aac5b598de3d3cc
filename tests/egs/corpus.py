"""Small seeded egs of every variety."""

import numpy as np
from scipy.sparse import csr_array

from stoker.egs import ChainOutput, Compressed, Example, Graph, Io

PDFS, COLUMNS, LEFT, RIGHT, STEP = 12, 5, 4, 3, 3


def at(times):
    return np.array([(0, t, 0) for t in times])


def graph_of(arcs, finals, states, start=0):
    """`arcs` are (source, target, label, cost); `finals` maps states to costs."""
    sources, targets, labels, costs = map(np.array, zip(*arcs, strict=True))
    return Graph(
        start, sources, targets, labels, costs, np.array([finals.get(i, np.inf) for i in range(states)])
    )


def layered_graph(rng, frames, *, normalized=True):
    """Two states a frame. If not `normalized`, it starts with epsilons to both of the first."""
    layers = [[0]] * (not normalized) + [[0] if normalized else [1, 2]]
    for _ in range(frames):
        layers.append([layers[-1][-1] + 1, layers[-1][-1] + 2])
    arcs = [] if normalized else [(0, 1, 0, 0.0), (0, 2, 0, 0.5)]
    for here, there in zip(layers[-frames - 1 :], layers[-frames:], strict=False):
        for state in here:
            labels = rng.permutation(PDFS if normalized else 2) + 1
            arcs += [(state, to, labels[i], rng.normal() * rng.integers(2)) for i, to in enumerate(there)]
    return graph_of(arcs, {layers[-1][0]: 0.0, layers[-1][1]: rng.random()}, layers[-1][1] + 1)


def looped_graph(rng):
    """Three states in a row with self-loops, numbered backwards."""
    arcs = [(i, j, rng.integers(PDFS) + 1, rng.random()) for i in range(3) for j in (i, i - 1) if j >= 0]
    return graph_of(arcs, {0: 0.25}, 3, start=2)


def inputs(rng, width, *, ivector, compress=True):
    times = range(-LEFT, width + RIGHT)
    features = (rng.normal(size=(len(times), COLUMNS)) * 10.0 ** rng.integers(-2, 3, COLUMNS)).astype("f")
    speaker = [Io("ivector", at([0]), Compressed.of(rng.normal(size=(1, 3))))] if ivector else []
    return [*speaker, Io("input", at(times), Compressed.of(features) if compress else features)]


def chain_egs(count, *, seed=0, frames=(4, 6), end_to_end=False, normalized=True, prefix="eg"):
    rng = np.random.default_rng(seed)
    for i in range(count):
        size = int(rng.choice(frames))
        graph = looped_graph(rng) if end_to_end else layered_graph(rng, size, normalized=normalized)
        output = ChainOutput("output", at(range(0, size * STEP, STEP)), [graph], PDFS, end_to_end=end_to_end)
        output.deriv_weights = rng.choice([0.5, 1], size)
        output.alignment_pdfs = rng.integers(PDFS, size=size) if end_to_end and i % 2 else None
        ios = inputs(rng, size * STEP, ivector=not end_to_end, compress=i % 5 != 4)
        yield Example(f"{prefix}{i:02}", ios, [output])


def plain_egs(count, *, seed=0, frames=(4,), dense=False, pdfs=PDFS, prefix="eg"):
    rng = np.random.default_rng(seed)
    for i in range(count):
        size = int(rng.choice(frames))
        targets = (rng.random((size, pdfs)) * (rng.random((size, pdfs)) < 0.15)).astype("f")
        matrix = (Compressed.of(targets) if i % 2 else targets) if dense else csr_array(targets)
        ios = [*inputs(rng, size, ivector=not dense), Io("output", at(range(size)), matrix)]
        yield Example(f"{prefix}{i:02}", ios)


def egs_directory(folder, examples, prefix):
    """Write two archives, their list, three subsets and the settings, as Kaldi's recipes leave them."""
    from stoker.egs import write

    examples, lines = list(examples), []
    (folder / "info").mkdir(parents=True)
    for i in (1, 2):
        write(f"ark,scp:{folder}/{prefix}.{i}.ark,{folder}/{prefix}.scp", examples[i - 1 :: 2])
        lines += (folder / f"{prefix}.scp").read_text().splitlines(keepends=True)
    (folder / f"{prefix}.scp").write_text("".join(lines))
    for i, subset in enumerate(("combine", "train_diagnostic", "valid_diagnostic")):
        (folder / f"{subset}.scp").write_text("".join(lines[i : i + 2]))
    (folder / "cmvn_opts").write_text("--norm-means=false\n")
    settings = {"num_archives": 2, "feat_dim": COLUMNS, "ivector_dim": 0, "frames_per_eg": 4}
    settings |= {
        "left_context": LEFT,
        "right_context": RIGHT,
        "left_context_initial": -1,
        "right_context_final": -1,
    }
    for name, value in settings.items():
        (folder / "info" / name).write_text(f"{value}\n")
    return folder
