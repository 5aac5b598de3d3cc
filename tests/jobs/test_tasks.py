"""Reruns do what is missing and no more, and every way of running gives the same bytes and indexes."""

import os
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import stoker as st
from stoker.formats.kaldi import script
from stoker.io.index_file import parse
from stoker.jobs.folders import run_in
from tests.jobs.corpora import contents, get, rewritten, stoker, write_features, write_split
from tests.jobs.test_convert import FORMATS, plain, speech


@pytest.mark.parametrize("form", FORMATS)
def test_processes_write_the_same_bytes(tmp_path, form):
    for jobs in (1, 2):
        st.convert(speech(), f"{form}:{tmp_path}/{jobs}", parts=3, shuffle=True, jobs=jobs)
    assert contents(tmp_path / "1") == contents(tmp_path / "2") != {}


def test_a_rerun_writes_what_is_missing_or_out_of_date(tmp_path):
    source, out = write_features(tmp_path / "in.ark", 9), tmp_path / "out"

    def run(deltas=2, **options):
        feats = st.read_kaldi(source).transform(data=[st.transforms.Deltas(deltas)])
        st.convert(feats, out / "a.ark", parts=3, **options)

    run()
    first = contents(out)
    written = sorted(name for name in first if not name.endswith(".index"))
    assert rewritten(out, run) == []
    (out / "a.2.ark").unlink()
    (out / "a.3.scp").write_text("damaged")
    assert rewritten(out, run) == ["a.2.ark", "a.2.scp", "a.3.ark", "a.3.scp", "a.scp"]
    assert contents(out) == first
    for options in ({"deltas": 1}, {"compress": True}, {"shuffle": True}, {"shuffle": True, "seed": 1}, {}):
        assert rewritten(out, partial(run, **options)) == written
    write_features(source, 9, seed=1)
    assert rewritten(out, run) == written


FACTOR = [1]


def scaled(array, rng):
    if FACTOR[0] == 2 and array.mean() > 6:
        raise ArithmeticError
    return array * FACTOR[0]


def test_parts_made_by_a_users_function_are_never_trusted(tmp_path):
    feats = st.read_kaldi(write_features(tmp_path / "in.ark", 9))
    run = partial(st.convert, feats.transform(data=[scaled]), tmp_path / "out/a.ark", parts=3)
    FACTOR[0] = 1
    run()
    before = contents(tmp_path / "out")
    FACTOR[0] = 2
    with pytest.raises((ArithmeticError, st.StokerError)):
        run()
    assert contents(tmp_path / "out") == before
    FACTOR[0] = 3
    run()
    assert plain(st.read_kaldi(tmp_path / "out/a.scp")) == [{"data": (r["data"] * 3).tolist()} for r in feats]


def test_a_list_of_other_files_is_not_replaced_unasked(tmp_path):
    st.convert(speech(), f"ark,scp:{tmp_path}/raw.ark,{tmp_path}/feats.scp", streams=["feats"])
    before = contents(tmp_path)
    for name in ("feats.ark", "feats.htk"):
        with pytest.raises(st.StokerError, match=r"feats\.scp lists other files"):
            st.convert(st.read_kaldi(tmp_path / "raw.ark"), tmp_path / name)
    assert contents(tmp_path) == before


def test_ids_repeated_far_apart_in_a_pipe_are_refused(tmp_path):
    path = write_features(tmp_path / "in.ark", 1, frames=120_000)
    with pytest.raises(st.StokerError, match="'0'"):
        st.convert(st.read_kaldi(f"ark:cat {path} {path} |"), tmp_path / "a.tar")
    assert os.listdir(tmp_path) == ["in.ark"]


def test_a_worker_keeps_the_folders_of_two_jobs_apart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other").mkdir()
    folders = [os.path.realpath(folder) for folder in (tmp_path, tmp_path / "other")] * 2

    def look():
        threading.Event().wait(0.01)
        return os.getcwd()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run_in, folders, [look] * 4)) == folders
    assert os.getcwd() == folders[0]
    with pytest.raises(ZeroDivisionError):
        run_in(folders[1], lambda: 1 / 0)


def entries(cache):
    """Return the indexes in a cache, without the times of their writing."""
    parsed = {path.name: parse(np.fromfile(path, np.uint8)[:-4]) for path in cache.glob("*.index")}
    assert parsed
    return {
        name: ({**header, "seal": None}, [array.tobytes() for array in arrays.values()])
        for name, (header, arrays) in parsed.items()
    }


class Counting(ProcessPoolExecutor):
    tasks = 0

    def submit(self, *arguments):
        self.tasks += 1
        return super().submit(*arguments)


OPENERS = {
    "archives": ("kaldi", lambda folder: st.read_kaldi(f"{folder}/feats.*.ark")),
    "scp": ("kaldi", lambda folder: st.read_kaldi(f"{folder}/labels.scp")),
    "shards": ("webdataset", lambda folder: st.read_webdataset(f"{folder}/*.tar")),
    "ctf": ("ctf", lambda folder: st.read_ctf(f"{folder}/*.ctf")),
    "mlf": ("htk", lambda folder: st.read_mlf(f"{folder}/*.mlf", f"{folder}/labels.1.states")),
    "egs": (None, lambda folder: st.read_egs(f"{folder}/cegs.*.ark")),
}


@pytest.mark.parametrize("name", OPENERS)
def test_tasks_build_the_index_that_a_plain_open_builds_and_finds(tmp_path, monkeypatch, name):
    form, open_source = OPENERS[name]
    monkeypatch.setattr(script, "_TASK_BYTES", 500)
    if form:
        st.convert(speech(), tmp_path / "data", format=form, parts=4)
        for saved in (tmp_path / "data").glob("*.index"):
            saved.unlink()
    else:
        write_split(tmp_path)
        get(tmp_path, tmp_path / "data")
        st.egs.copy(f"ark:{tmp_path}/data/cegs.1.ark", f"ark,t:{tmp_path}/data/cegs.2.ark")
    monkeypatch.setenv("STOKER_CACHE", str(tmp_path / "plain"))
    open_source(tmp_path / "data")
    monkeypatch.setenv("STOKER_CACHE", str(tmp_path / "tasks"))
    with Counting(2) as pool, st.indexing(executor=pool):
        open_source(tmp_path / "data")
    assert pool.tasks > 1 and entries(tmp_path / "plain") == entries(tmp_path / "tasks")
    files = [*(tmp_path / "tasks").glob("*.index")]
    before = [path.stat().st_ino for path in files]
    open_source(tmp_path / "data")
    assert [path.stat().st_ino for path in files] == before != []


def test_damage_found_by_a_worker_is_reported_as_it_is_here(tmp_path):
    st.convert(speech(), tmp_path / "a.ark", streams=["feats"], parts=4)
    os.truncate(tmp_path / "a.3.ark", 50)
    errors = []
    for jobs in (1, 2):
        with pytest.raises(st.FormatError, match=r"a\.3\.ark") as caught, st.indexing(jobs=jobs):
            st.read_kaldi(tmp_path / "a.*.ark")
        errors.append(vars(caught.value))
    assert errors[0] == errors[1]


@pytest.mark.processes
def test_the_index_command(tmp_path):
    st.convert(speech(), tmp_path / "a.ark", streams=["feats"], parts=4)
    cache = tmp_path / "cache"
    done = stoker(
        "index", "a.*.ark", "a.scp", "--jobs", 2, cwd=tmp_path, env={**os.environ, "STOKER_CACHE": cache}
    )
    assert done.stdout == "a.*.ark: 20 records\na.scp: 20 records\n"
    assert len([*cache.glob("*.index")]) == 2
