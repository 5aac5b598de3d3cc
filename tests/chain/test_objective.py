import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as some
from torch.testing import assert_close

import stoker as st
from benchmarks.chain_corpus import vector_graph
from stoker import chain
from stoker.formats.kaldi.egs.supervision import Supervision, collate

PDFS, STATES = 5, 4
RNG = np.random.default_rng(0)
# (source, target, pdf, cost). No arc has pdf 2.
ARCS = [
    (s, int(RNG.integers(STATES)), pdf, RNG.uniform(0.5, 2)) for s in range(STATES) for pdf in (0, 1, 3, 4, 4)
]
# The start state, the arcs, and the final costs.
LOOPS = (
    1,
    [(0, 0, 1, 0.3), (0, 2, 4, 0.1), (1, 0, 0, 1.0), (1, 1, 3, 0.5), (2, 2, 0, 0.2)],
    [0.7, np.inf, 0.1],
)
TWO_FRAMES = 0, [(0, 1, 0, 0.5), (0, 1, 1, 0.2), (1, 2, 3, 0.0)], [np.inf, np.inf, 0.0]


@pytest.fixture(scope="module")
def denominator(tmp_path_factory):
    path = tmp_path_factory.mktemp("chain") / "den.fst"
    path.write_bytes(
        vector_graph([[(p + 1, c, t) for s, t, p, c in ARCS if s == state] for state in range(STATES)])
    )
    return chain.Denominator(path)


def supervision(graphs, frames, **fields):
    starts, arcs, finals = zip(*graphs, strict=True)
    sources, targets, pdfs, costs = map(np.array, zip(*(arc for own in arcs for arc in own), strict=True))
    ones = np.ones(len(graphs), np.int64)
    offsets = (np.cumsum([0, *map(len, parts)]) for parts in (arcs, finals))
    given = *offsets, np.array(starts), sources, targets, pdfs, costs, np.concatenate(finals)
    weights = np.ones((len(graphs), frames)), np.linspace(1, 2, len(graphs))
    return Supervision(*given, *weights, frames * ones, PDFS * ones, 0 * ones, 3 * ones)._replace(**fields)


def random_outputs(egs, frames, scale=1.0):
    return torch.tensor(
        np.random.default_rng(frames).normal(0, scale, (egs, frames, PDFS)), requires_grad=True
    )


def step(alpha, arcs, scores):
    following = torch.zeros_like(alpha)
    for source, target, pdf, cost in arcs:
        following[target] += alpha[source] * (scores[pdf] - cost).exp()
    return following


def plain_numerator(graph, outputs):
    start, arcs, finals = graph
    alpha = torch.eye(len(finals), dtype=torch.float64)[start]
    for scores in outputs:
        alpha = step(alpha, arcs, scores)
    return (alpha @ (-torch.tensor(finals, dtype=torch.float64)).exp()).log()


def plain_denominator(outputs, leak):
    moves = np.zeros((STATES, STATES))
    for source, target, _, cost in ARCS:
        moves[source, target] += np.exp(-cost)
    moves /= moves.sum(1, keepdims=True) + 1
    visits = [np.linalg.matrix_power(moves, n)[0] for n in range(100)]
    initial = torch.tensor(np.mean([row / row.sum() for row in visits], axis=0))
    alpha = initial * (1 + leak)
    for scores in outputs:
        alpha = step(alpha, ARCS, scores)
        alpha = alpha + leak * initial * alpha.sum()
    return alpha.sum().log()


@given(some.integers(1, 6), some.sampled_from([0, 1e-5, 0.1]), some.sampled_from([1, 8]))
def test_values_and_gradients_equal_plain_loops(denominator, frames, leak, scale):
    graphs = [LOOPS, TWO_FRAMES if frames == 2 else LOOPS]
    egs = supervision(graphs, frames, deriv_weights=np.linspace(0, 1, 2 * frames).reshape(2, -1))
    outputs = random_outputs(2, frames, scale)
    plain = [plain_numerator(g, x) - plain_denominator(x, leak) for g, x in zip(graphs, outputs, strict=True)]
    expected = torch.stack(plain) * torch.tensor(egs.weights)
    gradient = torch.autograd.grad(expected.sum(), outputs)[0] * torch.tensor(egs.deriv_weights)[..., None]
    for given_outputs in (outputs, outputs.float()):
        found = chain.objective(given_outputs, egs, denominator, leaky_hmm=leak)
        assert found.dtype == given_outputs.dtype
        assert_close(found.double(), expected, atol=1e-4, rtol=1e-5)
        assert_close(torch.autograd.grad(found.sum(), outputs)[0], gradient, atol=1e-4, rtol=0)


def test_blocks_of_any_size_give_the_same_gradient(denominator, monkeypatch):
    egs, outputs = supervision([LOOPS, LOOPS], 4), random_outputs(2, 4)
    expected = torch.autograd.grad(chain.loss(outputs, egs, denominator), outputs)
    monkeypatch.setattr("stoker.chain.denominator._CPU_BLOCK_BUNDLES", 1)
    in_blocks = chain.Denominator(denominator.path)
    assert_close(torch.autograd.grad(chain.loss(outputs, egs, in_blocks), outputs), expected)


def test_gradcheck(denominator):
    egs, outputs = supervision([LOOPS, LOOPS], 4), random_outputs(2, 4)
    assert torch.autograd.gradcheck(lambda x: chain.objective(x, egs, denominator, leaky_hmm=0.1), outputs)
    assert torch.autograd.gradcheck(lambda x: chain.loss(x, egs, denominator, l2_regularize=0.3), outputs)
    assert torch.autograd.gradcheck(
        lambda x: chain.loss(random_outputs(2, 4), egs, denominator, xent_outputs=x), outputs
    )


def test_the_loss_adds_its_terms_for_each_frame(denominator):
    egs, outputs, xent = supervision([LOOPS, LOOPS], 3), random_outputs(2, 3), random_outputs(2, 3, 2)
    [posteriors] = torch.autograd.grad(sum(plain_numerator(LOOPS, x) for x in outputs), outputs)
    terms = (0.25 * outputs**2 - 0.2 * posteriors * xent.log_softmax(2)).sum((1, 2)) * torch.tensor([1, 2])
    expected = (terms - chain.objective(outputs, egs, denominator)) @ torch.tensor([3.0, 0.5]).double() / 6
    options = {"xent_regularize": 0.2, "l2_regularize": 0.5, "weights": np.array([3, 0.5])}
    assert_close(chain.loss(outputs, egs, denominator, xent_outputs=xent, **options), expected)


@pytest.mark.parametrize("scale", [30, 1e4, 1e30, np.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("leak", [0, 1e-5])
def test_extreme_outputs_stay_finite_under_autocast(denominator, scale, dtype, leak):
    egs = supervision([LOOPS] * 8, 150, weights=np.ones(8))
    outputs = (random_outputs(8, 150) * scale).to(dtype).detach().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        loss = chain.loss(outputs, egs, denominator, xent_outputs=outputs, l2_regularize=1e-4, leaky_hmm=leak)
        values = chain.objective(outputs, egs, denominator, leaky_hmm=leak)
    assert loss.isfinite() and torch.autograd.grad(loss, outputs)[0].isfinite().all()
    [gradient] = torch.autograd.grad(values.sum(), outputs)
    assert values.dtype == torch.float32 and values.isfinite().all() and gradient.abs().max() <= 1.001


def test_an_eg_without_a_path_or_with_nan_does_not_touch_the_others(denominator):
    outputs = random_outputs(3, 3)
    spoilt = outputs + torch.tensor([0, 0, np.nan])[:, None, None]
    values = chain.objective(spoilt, supervision([LOOPS, TWO_FRAMES, LOOPS], 3), denominator)
    [gradient] = torch.autograd.grad(values.sum(), outputs)
    assert_close(values[:1], chain.objective(outputs[:1], supervision([LOOPS], 3), denominator))
    assert values[1] == -10 * 3 * 1.5 and values[2].isnan()
    assert gradient[0].isfinite().all() and gradient[0].any() and not gradient[1].any()


def test_a_batch_without_egs_gives_every_parameter_a_zero_gradient(denominator):
    model = torch.nn.Linear(3, 2 * PDFS)
    outputs, xent = model(torch.zeros(0, 4, 3)).chunk(2, 2)
    assert chain.objective(outputs, collate([]), denominator).shape == (0,)
    (loss := chain.loss(outputs, collate([]), denominator, xent_outputs=xent, l2_regularize=1)).backward()
    assert loss == 0 and not model.weight.grad.any()


def test_arcs_without_a_pdf_take_no_frame(denominator):
    late = (
        0,
        [(0, 1, -1, 0.5), *((s + 1, t + 1, p, c) for s, t, p, c in TWO_FRAMES[1])],
        [np.inf, *TWO_FRAMES[2]],
    )
    with_epsilon, plain = (
        chain.objective(random_outputs(1, 2), supervision([graph], 2), denominator)
        for graph in (late, TWO_FRAMES)
    )
    assert_close(with_epsilon, plain - 0.5)


def test_a_denominator_first_used_for_inference_trains_and_pickles(denominator):
    fresh, egs, outputs = chain.Denominator(denominator.path), supervision([LOOPS], 3), random_outputs(1, 3)
    with torch.inference_mode():
        expected = chain.objective(outputs, egs, fresh)
    for each in (fresh, pickle.loads(pickle.dumps(fresh))):
        (found := chain.objective(outputs.mT.contiguous().mT, egs, each)).backward()
        assert found == expected


def test_what_does_not_fit_is_refused(denominator, tmp_path):
    egs, path = supervision([LOOPS], 3), tmp_path / "other.fst"
    with pytest.raises(ValueError, match=r"\(1, 4, 5\).*\(1, 3, 5\)"):
        chain.objective(random_outputs(1, 4), egs, denominator)
    with pytest.raises(TypeError, match="supervision"):
        chain.objective(random_outputs(1, 3), (egs, None), denominator)
    for label in (2, 9):
        path.write_bytes(vector_graph([[(label, 0.0, 0)]]))
        with pytest.raises(ValueError, match="another tree or language"):
            chain.objective(random_outputs(1, 3), egs, chain.Denominator(path))
    for states, message in [([[(0, 0.0, 0)]], "pdf on every arc"), ([[(1, 0.0, 1)], []], "paths end")]:
        path.write_bytes(vector_graph(states))
        with pytest.raises(st.FormatError, match=message):
            chain.Denominator(path)
