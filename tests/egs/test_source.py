import gzip
import json
import pickle
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import stoker as st
from stoker import egs
from stoker.egs.explaining import survey
from stoker.formats.kaldi.egs.folders import is_egs_folder
from stoker.io.files import Files
from stoker.source.base import files_of
from tests.egs.corpus import LEFT, PDFS, STEP, chain_egs, egs_directory, plain_egs

pytestmark = pytest.mark.usefixtures("data")


def batches(source, size=3, **options):
    return list(st.Reader(source, st.Sequences(size), **options))


def graph_in(supervision, row):
    arcs, states = slice(*supervision.arc_offsets[row:][:2]), slice(*supervision.state_offsets[row:][:2])
    columns = supervision.sources, supervision.targets, supervision.pdfs + 1, supervision.costs
    return egs.Graph(
        supervision.start_states[row], *(c[arcs] for c in columns), supervision.final_costs[states]
    )


def check_against_objects(found, table):
    expected = {eg.key: eg for eg in egs.read(table)}
    assert sorted(key for batch in found for key in batch.ids) == sorted(expected)
    for batch in found:
        for row, eg in enumerate(map(expected.get, batch.ids)):
            assert set(batch) == {part.name for part in [*eg.ios, *eg.outputs]}
            for io in eg.ios:
                data = batch[io.name].data
                data = data.toarray().reshape(len(batch.ids), -1, PDFS) if hasattr(data, "toarray") else data
                np.testing.assert_array_equal(data[row], io.dense())  # Also: no padding, so one shape.
            for output in eg.outputs:
                got = batch[output.name].data
                np.testing.assert_equal(vars(graph_in(got, row)), vars(output.graphs[0]))
                derivs = 1 if output.deriv_weights is None else output.deriv_weights
                np.testing.assert_array_equal(got.deriv_weights[row], derivs)
                facts = got.weights, got.frames, got.label_dims, got.left_contexts, got.subsampling
                assert [f[row] for f in facts] == [output.weight, len(output.indexes), PDFS, LEFT, STEP]


@pytest.mark.parametrize(
    "table",
    [
        *(f"ark:{name}" for name in ("chain", "e2e", "unnormalized", "old", "plain", "dense", "chain.txt")),
        *("scp:chain.scp", "scp:sort -r plain.scp |", "ark:cat chain |", "ark:cat plain.txt |"),
    ],
)
def test_batches_hold_what_the_egs_hold(table):
    for _ in range(2):  # The second time, from the cached index.
        check_against_objects(batches(st.read_egs(table)), table)


def test_an_archive_may_mix_text_and_binary_and_be_gzipped():
    egs.write("ark,t:text", chain_egs(4, prefix="text"))
    Path("mixed").write_bytes(Path("text").read_bytes() + Path("chain").read_bytes())
    Path("mixed.gz").write_bytes(gzip.compress(Path("mixed").read_bytes()))
    for source in (st.read_egs("mixed"), st.read_egs("mixed.gz"), st.join(st.read_egs("mixed.gz"))):
        check_against_objects(batches(source), "mixed.gz")


def test_a_long_pipe_is_read_in_blocks(monkeypatch):
    monkeypatch.setattr("stoker.formats.kaldi.egs.source.TABLE_BYTES", 3000)
    check_against_objects(batches(st.read_egs("ark:cat chain |")), "ark:chain")


def total_cost(graph, frames):
    """Return minus the log of the summed weight of all paths with this many labels."""
    mass = np.eye(len(graph.final_costs))[graph.start]
    for _ in range(frames):
        mass = np.bincount(graph.targets, mass[graph.sources] * np.exp(-graph.costs.astype(float)), len(mass))
    return -np.log(mass @ np.exp(-graph.final_costs.astype(float)))


@pytest.mark.parametrize("name", ["chain", "e2e"])
def test_total_path_weights_are_openfsts(kaldi_bin, name):
    found = {
        key: (batch["output"].data, row)
        for batch in batches(st.read_egs(name))
        for row, key in enumerate(batch.ids)
    }
    for text in Path(f"{name}.txt").read_text().split("</Nnet3ChainEg> ")[:-1]:  # As Kaldi printed them.
        supervision, row = found.pop(text.split()[0])
        frames = supervision.frames[row]
        Path("graph").write_text(text.split("<End2End>")[1].split("\n", 1)[1].split("\n\n")[0] + "\n")
        any_labels = [f"{t} {t + 1} {label} {label}\n" for t in range(frames) for label in range(1, PDFS + 1)]
        Path("frames").write_text("".join(any_labels) + f"{frames}\n")
        command = (
            "fstcompile --arc_type=log frames > frames.fst; fstcompile --arc_type=log graph | "
            "fstcompose - frames.fst | fstshortestdistance --reverse"
        )
        done = subprocess.run(
            command, shell=True, env={"PATH": str(kaldi_bin)}, capture_output=True, check=True
        )
        assert total_cost(graph_in(supervision, row), frames) == pytest.approx(
            float(done.stdout.split()[1]), abs=1e-4
        )
    assert not found


def test_shifts_rotate_and_give_the_rows_that_kaldis_shift_gives():
    reader = st.Reader(st.read_egs("ark:chain", frame_shifts=(0, 1, 2)), st.Sequences(2))
    for shift in (0, 1, 2, 0):
        egs.copy("ark:chain", "ark:shifted", frame_shift=shift)
        shifted = {eg.key: eg for eg in egs.read("ark:shifted")}
        for batch in reader:
            for row, eg in enumerate(map(shifted.get, batch.ids)):
                rows, left = batch["input"].data[row], batch["output"].data.left_contexts[row]
                first = eg["output"].indexes[0, 1] - left - eg["input"].indexes[0, 1]
                assert left == LEFT - 1 and len(rows) == len(eg["input"].indexes) - 2
                np.testing.assert_array_equal(rows, eg["input"].dense()[first:][: len(rows)])
                np.testing.assert_array_equal(batch["ivector"].data[row], eg["ivector"].dense())
    with pytest.raises(st.StokerError, match="chain egs"):
        st.read_egs("ark:plain", frame_shifts=(0, 1))


@pytest.mark.parametrize(("prefix", "make"), [("cegs", chain_egs), ("egs", plain_egs)])
def test_directories_alone_and_combined(prefix, make):
    egs_directory(Path("en"), make(9, prefix="en"), prefix)
    egs_directory(Path("fr"), make(7, prefix="fr", seed=1), prefix)
    check_against_objects(batches(st.read_egs("en")), f"scp:en/{prefix}.scp")
    egs.combine(["en", "fr"], "both", block_size=2, lang2weight=[0.25, 2])
    found = batches(st.read_egs(Path("both")))
    check_against_objects(found, f"scp:cat en/{prefix}.scp fr/{prefix}.scp |")
    for batch in [*found, *batches(st.read_egs("both", subset="valid_diagnostic"))]:
        rows = {(key[:2], *rest) for key, *rest in zip(batch.ids, batch.corpus, batch.weights, strict=True)}
        assert rows in ({("en", "output-0", 0.25)}, {("fr", "output-1", 2)})
    assert list(st.read_egs("en", subset="combine").ids) == ["en00", "en02"]
    Path(f"en/{prefix}.2.ark").unlink()
    with pytest.raises(st.StokerError, match=f"{prefix}.2.ark"):
        st.read_egs("en")


def test_renamed_outputs_are_languages():
    egs.copy("ark:chain", "ark:out", outputs="ark:names")
    for batch in batches(st.read_egs("out")):
        assert set(batch.corpus) == {f"output-{int(key[2:]) % 2}" for key in batch.ids} and "output" in batch
        assert len(set(batch.corpus)) == 1


def with_languages(script, languages):
    lines = [line.split() for line in Path(script).read_text().splitlines()]
    return [f"{key}?lang={languages[i % len(languages)]} {place}\n" for i, (key, place) in enumerate(lines)]


@pytest.mark.parametrize("table", ["scp:keyed.scp", "keyed", "ark:cat keyed |", "merged.keyed"])
def test_keys_name_languages(table):
    Path("keyed.scp").write_text("".join(with_languages("chain.scp", ["en", "fr"])))
    egs.copy("scp:keyed.scp", "ark:keyed")
    egs.merge("ark:keyed", "ark:merged.keyed", minibatch_size="1:3", multilingual_eg=True)
    found = batches(st.read_egs(table), 8)
    assert sum(len(batch.ids) for batch in found) == len(st.read_egs("chain"))
    for batch in found:
        assert [f"output-{language}" for language in {key[-2:] for key in batch.ids}] == [*{*batch.corpus}]


def test_the_directories_of_chain2():
    lines = with_languages("chain.scp", ["en", "fr"])
    lists = {"all": lines, "train": lines[3:], "train.1": lines[3:7], "train.2": lines[7:]}
    lists |= {"heldout_subset": lines[:3], "train.3": lines[:1]}  # The last is left from an earlier run.
    Path("dir").mkdir()
    for name, own in lists.items():
        Path(f"dir/{name}.scp").write_text("".join(own))
        weights = f"train.weight.{name[-1]}" if name[-1].isdigit() else f"{name}.weight"
        keys = [line.split()[0] for line in own]
        Path(f"dir/{weights}.ark").write_text("".join(f"{key} {1 + key.endswith('fr')}\n" for key in keys))
    for stage, wanted in (("raw", lines), ("processed", lines[3:]), ("randomized", lines[3:])):
        Path("dir/info.txt").write_text(f"dir_type {stage}_chain_egs\r\nnum_scp_files 2\nlangs en fr")
        assert list(st.read_egs("dir").ids) == [line.split()[0] for line in wanted]
        assert survey("dir")[0]["egs"] == len(wanted) and is_egs_folder("dir")
    assert len(st.read_egs("dir", subset="heldout_subset")) == 3
    assert survey("dir", subset="heldout_subset")[0]["egs"] == 3
    for batch in batches(st.read_egs("dir")):
        assert {*zip(batch.corpus, batch.weights, strict=True)} in ({("output-en", 1)}, {("output-fr", 2)})
    with pytest.raises(st.StokerError, match="heldout_subset"):
        st.read_egs("dir", subset="valid_diagnostic")


@pytest.mark.parametrize("name", ["chain", "e2e", "plain", "dense"])
@pytest.mark.parametrize("table", ["ark:out", "scp:out.scp"])
def test_merged_egs_are_taken_apart(name, table):
    originals = {eg["input"].dense().tobytes(): eg for eg in egs.read(name)}
    egs.merge(f"ark:{name}", "ark,scp:out,out.scp", minibatch_size="1:4")
    lost = 0.0
    for batch in batches(st.read_egs(table)):
        for row, key in enumerate(batch.ids):
            eg, got = originals.pop(batch["input"].data[row].tobytes()), batch["output"].data
            assert key.startswith("merged-")
            if not eg.outputs:
                got = got.toarray().reshape(len(batch.ids), -1, PDFS) if hasattr(got, "toarray") else got
                np.testing.assert_array_equal(got[row], eg["output"].dense())
                continue
            output, frames = eg["output"], got.frames[row]
            np.testing.assert_array_equal(
                got.deriv_weights[row], 1 if (w := output.deriv_weights) is None else w
            )
            assert (got.left_contexts[row], got.subsampling[row]) == (LEFT, STEP)
            assert {*graph_in(got, row).labels} == {*output.graphs[0].labels}
            lost += total_cost(graph_in(got, row), frames) - total_cost(output.graphs[0], frames)
    assert not originals and lost == pytest.approx(0, abs=1e-4)


def test_a_source_knows_its_lists_and_archives():
    assert {Path(path).name for path in files_of(st.read_egs("chain.scp"))} == {"chain.scp", "chain"}


def test_ranks_share_the_egs_and_resume():
    source = pickle.loads(pickle.dumps(st.read_egs("chain", frame_shifts=(0, 1, 2))))
    ranks = [batches(source, 4, rank=rank, world_size=2) for rank in range(2)]
    assert len(ranks[0]) == len(ranks[1])
    assert Counter(key for rank in ranks for batch in rank for key in batch.ids) == Counter(source.ids)
    reader, resumed = (st.Reader(source, st.Sequences(2), threads=threads) for threads in (1, 3))
    list(reader)
    steps = iter(reader)
    next(steps)
    resumed.load_state_dict(reader.state_dict())
    for expected, got in zip(steps, resumed, strict=True):
        np.testing.assert_equal(dict(got), dict(expected))


def test_supervision_reaches_torch():
    torch = pytest.importorskip("torch")
    supervision = batches(st.read_egs("chain"), to="torch")[0]["output"].data
    assert all(isinstance(field, torch.Tensor) for field in supervision)


def test_one_record_and_single_frames():
    eg = next(egs.read("ark:chain"))
    assert (
        st.read_egs("chain")["eg00"]["output"].unpack().costs.tolist()
        == eg["output"].graphs[0].costs.tolist()
    )
    egs.copy("ark:plain", "ark:single", frame=1, left_context=0, right_context=0)
    (batch,) = st.Reader(st.read_egs("single"), st.Frames(100))
    assert batch["input"].data.shape == (14, 5) and batch["output"].data.shape == (14, PDFS)


def test_unreadable_entries_raise_or_are_counted():
    Path("some.scp").write_text("lost nowhere:5\n" + Path("chain.scp").read_text() + "amiss chain:9\n")
    with pytest.raises(st.FormatError, match="lost"):
        batches(st.read_egs("some.scp"))
    check_against_objects(batches(st.read_egs("some.scp"), on_error="skip"), "ark:chain")
    check_against_objects(batches(st.read_egs("scp,p:some.scp")), "ark:chain")


def test_a_damaged_graph_is_named():
    examples = list(chain_egs(4, frames=(4,)))
    examples[2]["output"].graphs[0].labels[0] = PDFS + 1
    egs.write("ark:bad", examples)
    with pytest.raises(st.FormatError, match=r"bad, byte \d+, key 'eg02': .*out of range"):
        batches(st.read_egs("bad"))
    assert sum(len(batch.ids) for batch in batches(st.read_egs("bad"), on_error="skip")) == 3


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("ark:cat chain e2e |", "separate sources"),
        ("ark:head -c 2000 chain |", "cut short"),
        ("scp:echo 'k cat chain |' |", "allow_commands"),
        ("scp:/dev/null", "no egs"),
        (".", "not an egs directory"),
    ],
)
def test_refusals(table, message):
    with pytest.raises(st.StokerError, match=message):
        batches(st.read_egs(table))


@pytest.mark.parametrize("table", ["scp:net.scp", "scp,p:net.scp", "ark,p:net.*.ark"])
def test_a_failing_network_loses_no_egs(table, monkeypatch):
    examples, read_range = list(plain_egs(6)), Files.read_range
    for i in range(2):
        egs.write(f"ark,scp:net.{i}.ark,net.{i}.scp", examples[i::2])
    Path("net.scp").write_text(Path("net.0.scp").read_text() + Path("net.1.scp").read_text())

    def failing(files, file, *span):
        if files.paths[file] == "net.1.ark":
            raise st.StokerError("7 attempts failed")
        return read_range(files, file, *span)

    with monkeypatch.context() as patch:
        patch.setattr(Files, "read_range", failing)
        with pytest.raises(st.StokerError, match="attempts failed"):
            st.read_egs(table)
    assert len(st.read_egs(table)) == len(examples)


@pytest.mark.parametrize("table", ["ark,p:mock://chain", "scp,p:net.scp"])
def test_a_failing_network_is_not_forgiven_by_a_command(table, monkeypatch):
    def failing(*_):
        raise st.StokerError("7 attempts failed")

    Path("net.scp").write_text("key mock://chain:5\n")
    monkeypatch.setattr("stoker.io.files.open_lists", lambda _: Files.open(["chain"]))
    monkeypatch.setattr(Files, "read_range", failing)
    with pytest.raises(st.StokerError, match="attempts failed"):
        egs.copy(table, "ark:out")


def test_a_checkpoint_from_before_languages_were_kept_apart_resumes():
    state = json.loads(Path(__file__).with_name("languages_0.1.0.json").read_text())
    reader = st.Reader(st.read_egs("languages.scp"), st.Sequences(3), seed=3)
    reader.load_state_dict(state["state"])
    assert [list(batch.ids) for batch in reader] == state["left"]
    assert all(len(set(batch.corpus)) == 1 for batch in reader)


def test_shifted_egs_are_not_cached():
    with pytest.raises(st.StokerError, match="cannot be cached"):
        st.read_egs("ark:chain", frame_shifts=(0, 1)).cache()
