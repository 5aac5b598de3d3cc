"""Egs made in parts, and shuffled across archives."""

import os
import subprocess
from functools import partial

import numpy as np
import pytest

import stoker as st
from stoker.cli.egs import main
from stoker.egs import Example, Io
from tests.jobs.corpora import PARTS, contents, get, rewritten, write_split

NAMES = [f"cegs.{part + 1}.ark" for part in range(PARTS)]


@pytest.fixture
def split(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_split(tmp_path)
    return tmp_path


def keys(path):
    return [eg.key for eg in st.egs.read(f"ark:{path}")]


def test_each_part_has_its_own_utterances_on_any_number_of_processes(split):
    summary = get(split, "1")
    get(split, "2", jobs=2)
    assert contents(split / "1") == contents(split / "2") and summary.read == 24
    for part, name in enumerate(NAMES):
        assert {key.split("-")[0] for key in keys(f"1/{name}")} == {
            f"u{i:06}" for i in range(part, 24, PARTS)
        }
    assert summary.written == sum(len(keys(f"1/{name}")) for name in NAMES)


def test_no_two_parts_or_seeds_share_their_random_numbers(split):
    write_numbered(split / "in", [40])
    for name in NAMES:
        (split / name).write_bytes((split / "in/0.ark").read_bytes())
    for seed in (0, 1):
        tables = "ark:cegs.JOB.ark", f"ark:{seed}/JOB.ark"
        st.egs.in_parts(st.egs.copy, *tables, parts=PARTS, keep_proportion=0.5, srand=seed)
    assert len({*contents(split / "0").values(), *contents(split / "1").values()}) == 2 * PARTS


def test_a_rerun_skips_parts_only_while_their_inputs_are_unchanged(split):
    out, run = split / "out", partial(get, split, "out")
    first = run()
    assert rewritten(out, run) == [] and vars(run()) == vars(first)
    (split / "cm.2.scp").write_text((split / "cm.2.scp").read_text().split("\n", 1)[1])
    (out / NAMES[3]).unlink()
    assert rewritten(out, run) == [NAMES[1], NAMES[3]]
    (split / "cm.ark").write_bytes((split / "cm.ark").read_bytes())  # Named only inside the scps.
    assert rewritten(out, run) == NAMES
    assert rewritten(out, partial(run, left_context=3)) == NAMES
    run = partial(run, normalization_fst="normalization.fst")
    assert rewritten(out, run) == NAMES and rewritten(out, run) == []
    os.utime("normalization.fst", (1, 1))
    assert rewritten(out, run) == NAMES


def test_a_command_may_read_anything_so_its_parts_are_made_again(split):
    get(split, "in")
    run = partial(
        st.egs.in_parts, st.egs.copy, "ark:cat in/cegs.JOB.ark |", "ark:out/cegs.JOB.ark", parts=PARTS
    )
    run()
    assert rewritten(split / "out", run) == NAMES and contents(split / "out") == contents(split / "in")


def test_the_commands_run_in_parts_but_not_under_kaldis_names(split):
    cutting = ["--num-frames=30,21", "--frame-subsampling-factor=3", "--left-context=2"]
    tables, tasks = (
        ["scp:cm.JOB.scp", "scp:supervision.scp", "ark:cut/cegs.JOB.ark"],
        ["--parts=4", "--jobs=2"],
    )
    assert main(["get", *tasks, *cutting, *tables]) == 0
    get(split, "expected")
    assert contents(split / "cut") == contents(split / "expected")
    assert main(["normalize", *tasks, "normalization.fst", tables[-1], "ark:normal.JOB.ark"]) == 0
    st.egs.normalize("normalization.fst", "ark:cut/cegs.3.ark", "ark:expected.ark")
    assert (split / "normal.3.ark").read_bytes() == (split / "expected.ark").read_bytes()
    assert main(["copy", *tasks, tables[-1], "ark:JOB.a", "ark:JOB.b"]) == 0
    assert (keys("2.a"), keys("2.b")) == (keys("cut/cegs.2.ark")[::2], keys("cut/cegs.2.ark")[1::2])
    assert main(["shuffle-all", *tasks, "--srand=3", "ark:cut/cegs.*.ark", "ark:mixed/JOB.ark"]) == 0
    st.egs.shuffle_all([f"cut/{name}" for name in NAMES], "ark:same/JOB.ark", parts=4, srand=3)
    assert contents(split / "mixed") == contents(split / "same")
    assert main(["nnet3-chain-get-egs", *tasks, *cutting, *tables]) == 255
    assert main(["get", "--jobs=2", *cutting, *tables]) == 255


@pytest.mark.parametrize(
    ("source", "destination", "parts", "problem"),
    [
        ("ark:cegs.JOB.ark", "ark:out.ark", 4, "every part would write"),
        ("ark:cegs.JOB.ark", "ark,scp:out.JOB.ark,out.scp", 4, "every part would write 'out.scp'"),
        ("ark:cegs.1.ark", "ark:out.JOB.ark", 4, "every part would read"),
        ("ark:-", "ark:out.ark", 1, "standard input"),
        ("ark:cegs.1.ark", "ark:-", 1, "name an archive"),
        ("ark:cegs.JOB.ark", "ark:./cegs.JOB.ark", 4, "both read and written"),
        ("ark:cegs.JOB.ark", "ark:cm.JOB.scp", 3, "cm.4.scp is left from a run with more parts"),
        ("ark:cegs.JOB.ark", "ark:out.JOB.ark", 0, "at least 1"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(split, source, destination, parts, problem):
    get(split, ".")
    before = contents(split)
    with pytest.raises((ValueError, st.StokerError), match=problem):
        st.egs.in_parts(st.egs.copy, source, destination, parts=parts)
    assert contents(split) == before


def test_inputs_past_the_last_part_are_pointed_out(split, caplog):
    get(split, "out", parts=3)
    assert "cm.4.scp is not read" in caplog.text


def write_numbered(folder, counts, columns=2):
    """Write archives of plain egs whose values are their numbers, and whose keys also name the archive."""
    folder.mkdir()
    for archive, count in enumerate(counts):
        rows = (
            [Io("input", [(0, 0, 0)], np.full((1, columns + i % 3), i, np.float32))] for i in range(count)
        )
        st.egs.write(
            f"ark:{folder}/{archive}.ark", (Example(f"{archive}-{i}", ios) for i, ios in enumerate(rows))
        )
    return f"ark:{folder}/*.ark"


def test_a_shuffle_keeps_every_eg_and_mixes_well_whatever_its_memory(tmp_path):
    source = write_numbered(tmp_path / "in", [1500, 0, 500, 1], columns=2000)  # 16 MB.
    for name, options in {"a": {}, "b": {"memory_mb": 1, "jobs": 2}, "c": {"srand": 1}}.items():
        assert (
            st.egs.shuffle_all(source, f"ark:{tmp_path}/{name}/JOB.ark", parts=3, **options).written == 2001
        )
    assert contents(tmp_path / "a") == contents(tmp_path / "b") != contents(tmp_path / "c")
    archives = [list(st.egs.read(f"ark:{tmp_path}/b/{part}.ark")) for part in (1, 2, 3)]
    found = sorted(eg.key for egs in archives for eg in egs)
    assert found == sorted(key for path in (tmp_path / "in").iterdir() for key in keys(path))
    for egs in archives:
        origins, numbers = np.array([eg.key.split("-") for eg in egs], int).T
        assert [eg["input"].matrix[0, -1] for eg in egs] == numbers.tolist()
        assert abs(len(egs) - 667) <= 2 and len({*numbers % 3}) == 3
        assert all(abs(np.corrcoef(x, np.arange(len(egs)))[0, 1]) < 0.15 for x in (origins, numbers))


def test_a_shuffle_writes_lists_and_text_and_more_parts_than_egs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = write_numbered(tmp_path / "in", [5])
    for destination in ("ark:JOB.ark", "ark,t,scp:JOB.txt,JOB.scp"):
        st.egs.shuffle_all(source, destination, parts=6)
    for part in range(1, 7):
        st.egs.copy(f"scp:{part}.scp", "ark:again.ark")
        assert (tmp_path / "again.ark").read_bytes() == (tmp_path / f"{part}.ark").read_bytes()
    assert sorted(len(keys(f"{part}.ark")) for part in range(1, 7)) == [0, 1, 1, 1, 1, 1]


def test_a_shuffle_resumes_and_is_redone_when_an_input_changes(tmp_path):
    source, out = write_numbered(tmp_path / "in", [20, 20]), tmp_path / "out"
    run = partial(st.egs.shuffle_all, source, f"ark:{out}/JOB.ark", parts=2)
    whole = (tmp_path / "in/1.ark").read_bytes()
    (tmp_path / "in/1.ark").write_bytes(whole[:-30])
    with pytest.raises(st.FormatError, match=r"1\.ark"):
        run()
    [scratch] = out.iterdir()
    assert len(os.listdir(scratch)) == 1
    (tmp_path / "in/1.ark").write_bytes(whole)
    assert run().written == 40 and sorted(os.listdir(out)) == ["1.ark", "2.ark"]
    first = contents(out)
    assert rewritten(out, run) == []
    (out / "2.ark").unlink()
    assert rewritten(out, run) == ["2.ark"] and contents(out) == first
    (tmp_path / "in/1.ark").write_bytes(b"")
    assert run().written == 20 and len(keys(out / "1.ark")) == 10


def test_plain_and_chain_egs_are_not_shuffled_together(split):
    get(split, "chain")
    with pytest.raises(st.StokerError, match="shuffle them apart"):
        st.egs.shuffle_all([write_numbered(split / "plain", [2]), "chain/*.ark"], "ark:out.ark")
    assert not os.path.exists("out.ark")


def test_real_kaldi_reads_a_shuffle(split, kaldi_bin):
    get(split, "in")
    st.egs.shuffle_all("in/*.ark", "ark,scp:out.ark,out.scp")
    done = subprocess.run([kaldi_bin / "nnet3-chain-copy-egs", "scp:out.scp", "ark:-"], capture_output=True)
    assert done.stdout == (split / "out.ark").read_bytes() != b""
