import re
import runpy
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import stoker as st
from stoker import chain

pytestmark = pytest.mark.processes


@pytest.fixture
def kaldi(kaldi_bin, shared, tmp_path, monkeypatch):
    """Run a script beside the real corpora, and return its log."""
    for language in ("en", "fr"):
        (tmp_path / language).symlink_to(shared / "data/kaldi" / language)
    monkeypatch.chdir(tmp_path)

    def run(script):
        done = subprocess.run(
            script, shell=True, env={"PATH": str(kaldi_bin)}, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stderr

    return run


def network_outputs(kaldi, model, reader):
    """Yield each batch with what Kaldi's network makes of it."""
    batches = list(reader)
    with st.write_kaldi("ark:inputs") as writer:
        for i, batch in enumerate(batches):
            writer.write([f"{i}-{row}" for row in range(len(batch.ids))], *batch["input"])
    kaldi(f"nnet3-compute --use-gpu=no {model} ark:inputs ark:outputs")
    outputs = st.read_kaldi("ark:outputs")
    for i, batch in enumerate(batches):
        egs = batch["output"].data
        rows = int(egs.left_contexts[0]) + int(egs.subsampling[0]) * np.arange(int(egs.frames[0]))
        yield (
            batch,
            torch.tensor(np.array([outputs[f"{i}-{row}"]["data"][rows] for row in range(len(batch.ids))])),
        )


@pytest.mark.parametrize(
    "name",
    [
        "en/cegs/valid_diagnostic",
        "fr/cegs/valid_diagnostic",
        "en/variants/unconstrained",
        "en/variants/e2e",
        "en/variants/unnormalized",
        "en/variants/unconstrained_unnormalized",
    ],
)
def test_the_objective_equals_kaldi(kaldi, name):
    model, graph = f"{name[:2]}/chain/final.raw", f"{name[:2]}/chain/den.fst"
    merged = f"'ark:nnet3-chain-merge-egs --minibatch-size=1:8 ark:{name}.cegs ark:- |'"
    log = kaldi(f"nnet3-chain-compute-prob --l2-regularize=0.01 {model} {graph} {merged}")
    expected, with_l2 = map(float, re.search(r"'output' is (\S+) \+ \S+ = (\S+) per frame", log).groups())
    denominator, sums = chain.Denominator(graph), np.zeros(3)
    reader = st.Reader(st.read_egs(f"{name}.cegs"), st.Sequences(5), to="torch")
    for batch, outputs in network_outputs(kaldi, model, reader):
        egs = batch["output"].data
        frames = (egs.weights * egs.frames).sum()
        loss = chain.loss(outputs, egs, denominator, l2_regularize=0.01)
        sums += [chain.objective(outputs, egs, denominator).sum(), -loss * frames, frames]
    assert sums[:2] / sums[2] == pytest.approx([expected, with_l2], abs=1e-4)


def test_merged_egs_give_the_objective_of_their_parts(kaldi):
    kaldi("nnet3-chain-merge-egs --minibatch-size=1:8 ark:en/cegs/valid_diagnostic.cegs ark:merged")
    denominator, total, frames = chain.Denominator("en/chain/den.fst"), 0, 0
    reader = st.Reader(st.read_egs("merged"), st.Sequences(5))
    for batch, outputs in network_outputs(kaldi, "en/chain/final.raw", reader):
        total += chain.objective(outputs, batch["output"].data, denominator).sum()
        frames += batch["output"].data.frames.sum()
    assert total / frames == pytest.approx(-0.537055, abs=1e-4)


def test_a_step_of_training_equals_kaldi(kaldi):
    """The network is one bias for each head, so that Kaldi's step shows its gradients, summed over frames."""
    rng, lines = np.random.default_rng(0), ["input-node name=input dim=40"]
    biases = torch.tensor(rng.normal(size=(2, 160)), dtype=torch.float32, requires_grad=True)
    for name, bias in zip(("a", "b"), biases.tolist(), strict=True):
        Path(name).write_text("[\n" + "\n".join("0 " * 40 + str(value) for value in bias) + " ]")
        lines += [f"component name={name} type=AffineComponent matrix={name} learning-rate=1"]
        lines += [f"component-node name={name} component={name} input=input"]
    lines += [
        "component name=c type=LogSoftmaxComponent dim=160",
        "component-node name=c component=c input=b",
    ]
    Path("config").write_text(
        "\n".join([*lines, "output-node name=output input=a", "output-node name=output-xent input=c"])
    )
    kaldi(
        "nnet3-init config 0.raw && nnet3-chain-get-egs --num-frames=90 --frame-subsampling-factor=3 "
        "--deriv-weights-rspecifier=ark:en/chain/deriv_weights.ark en/chain/normalization.fst "
        "scp:en/feats/fm.scp scp:en/chain/supervision.scp ark:- | nnet3-chain-subset-egs --n=4 ark:- ark:egs && "
        "nnet3-chain-merge-egs --minibatch-size=4 ark:egs ark:merged && nnet3-chain-train --use-gpu=no "
        "--max-param-change=0 --xent-regularize=0.2 --l2-regularize=0.01 --leaky-hmm-coefficient=0.1 "
        "0.raw en/chain/den.fst ark:merged - | nnet3-copy --binary=false - 1.raw"
    )
    stepped = np.loadtxt(re.findall(r"<BiasParams> +\[(.*?)\]", Path("1.raw").read_text()))
    [batch] = st.Reader(st.read_egs("egs"), st.Sequences(4))
    egs, (outputs, xent) = batch["output"].data, biases[:, None, None].expand(2, 4, 30, 160)
    assert len(np.unique(egs.deriv_weights)) > 1
    options = {"xent_regularize": 0.2, "l2_regularize": 0.01, "leaky_hmm": 0.1}
    chain.loss(outputs, egs, chain.Denominator("en/chain/den.fst"), xent_outputs=xent, **options).backward()
    np.testing.assert_allclose((biases - 120 * biases.grad).detach(), stepped, atol=1e-3)


def test_kaldi_decodes_what_the_example_learns(kaldi, capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/train_chain.py"))
    features = "scp:en/data/feats.scp"
    example["main"](
        ["en/cegs", "en/chain/den.fst", "--epochs=12", "--width=64", "--decode", features, "ark:scores"]
    )
    first, *_, last = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert first < last
    # The graph is a free loop of phones.
    phones = re.search(r"<ForPhones>(.*?)<", Path("en/chain/0.trans_mdl").read_text(), re.DOTALL)[1].split()
    Path("loop").write_text("".join(f"0 0 {phone} {phone} 1\n" for phone in phones) + "0\n")
    log = kaldi(
        "fstcompile loop loop.fst && compile-graph --transition-scale=1 --self-loop-scale=1 en/chain/tree "
        "en/chain/0.trans_mdl loop.fst loop.fst HCLG.fst && latgen-faster-mapped --acoustic-scale=1 --lattice-beam=1 "
        "en/chain/0.trans_mdl HCLG.fst ark:scores ark:lattices ark,t:found && "
        "/bin/gzip -dc en/ali/ali.gz | ali-to-phones en/ali/trans.mdl ark:- ark,t:spoken && "
        "compute-wer --mode=strict ark:spoken ark:found >&2"
    )
    assert float(re.search(r"%WER (\S+)", log)[1]) < 40


def test_each_language_of_a_combined_directory_meets_its_own_denominator(kaldi):
    st.egs.combine(["en/cegs", "fr/cegs"], "both", lang2weight=[1, 0.5])
    denominators = {
        f"output-{i}": chain.Denominator(f"{name}/chain/den.fst") for i, name in enumerate(("en", "fr"))
    }
    seen = set()
    for batch in st.Reader(st.read_egs("both", subset="valid_diagnostic"), st.Sequences(4), to="torch"):
        egs, denominator = batch["output"].data, denominators[batch.corpus[0]]
        outputs = torch.zeros(len(batch.ids), int(egs.frames[0]), denominator.pdfs)
        plain, weighted = (
            chain.loss(outputs, egs, denominator, weights=each) for each in (None, batch.weights)
        )
        seen.add((denominator.pdfs, round(float(weighted / plain), 5)))
    assert seen == {(160, 1), (120, 0.5)}
