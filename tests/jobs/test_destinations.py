"""No input or unrelated file is lost, and a destination is the old corpus, the new one, or unreadable."""

import gzip
import itertools
import os
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest

import stoker as st
from tests.jobs.corpora import contents, rewritten, write_features
from tests.jobs.test_convert import FORMATS, plain, speech


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def unpicklable(source):
    lock = threading.Lock()
    return source.map(lambda record: (lock, record)[1])


def gzipped_in_place(path):
    with open(path, "r+b") as file:
        data = gzip.compress(file.read())
        file.seek(0)
        file.write(data)
        file.truncate()
    return path


INPUTS = {
    "list": ("kaldi", lambda: st.join(feats=st.read_kaldi("out/feats.scp"))),
    "archive": ("kaldi", lambda: st.join(feats=st.read_kaldi(shutil.copy("out/feats.scp", "copy.scp")))),
    "link": ("kaldi", lambda: os.symlink("out", "link") or st.join(feats=st.read_kaldi("link/feats.ark"))),
    "mlf": ("htk", lambda: st.join(labels=st.read_mlf("out/labels.mlf", "out/labels.states"))),
    "states": (
        "htk",
        lambda: st.join(labels=st.read_mlf(shutil.copy("out/labels.mlf", "a.mlf"), "out/labels.states")),
    ),
    "tar": ("webdataset", lambda: st.read_webdataset("out/data.tar")),
    "compressed tar": ("webdataset", lambda: st.read_webdataset(gzipped_in_place("out/data.tar"))),
    "ctf": ("ctf", lambda: st.read_ctf("out/data.ctf")),
    "cbf": ("cbf", lambda: st.read_cbf("out/data.cbf")),
}


@pytest.mark.parametrize("wrap", [lambda source: source, unpicklable], ids=["plain", "unpicklable"])
@pytest.mark.parametrize("name", INPUTS)
def test_no_input_is_overwritten(tmp_path, name, wrap):
    form, open_source = INPUTS[name]
    st.convert(speech(), f"{form}:out")
    source, before = wrap(open_source()), contents(tmp_path / "out")
    with pytest.raises(st.StokerError, match="both read and written"):
        st.convert(source, f"{form}:out")
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize(
    ("form", "name", "line"),
    [
        ("kaldi", "feats.scp", "x /elsewhere/feats.1.ark:12\n"),
        ("htk", "feats.scp", "x.fea=other.htk[0,3]\n"),
        ("htk", "labels.1.mlf", '"x.lab"\n0 100000 sil\n.\n'),
        ("htk", "labels.2.states", "sil\n"),
    ],
)
def test_a_list_with_any_foreign_line_is_kept(tmp_path, form, name, line):
    st.convert(speech(), f"{form}:out", parts=2)
    st.convert(speech(9), f"{form}:out", parts=2)
    with open(f"out/{name}", "a") as file:
        file.write(line)
    before = contents(tmp_path / "out")
    with pytest.raises(st.StokerError, match=f"{name} lists other files"):
        st.convert(speech(), f"{form}:out", parts=2)
    assert contents(tmp_path / "out") == before


def test_split_lists_of_other_files_are_kept(tmp_path):
    (tmp_path / "a.2.scp").write_text("x raw.ark:2\n")
    with pytest.raises(st.StokerError, match=r"a.2.scp lists other files"):
        st.convert(speech(), "a.ark", streams=["feats"], parts=2)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(("old", "new"), [(1, 3), (3, 1), (4, 2)])
def test_the_files_of_another_number_of_parts_are_not_left_beside_the_new(tmp_path, form, old, new):
    st.convert(speech(), f"{form}:out", parts=old)
    before = contents(tmp_path / "out")
    with pytest.raises(st.StokerError, match="is left from a run"):
        st.convert(speech(), f"{form}:out", parts=new)
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize(("form", "name"), [("parquet", "data/a.parquet"), ("webdataset", "a.tar")])
def test_a_folder_does_not_get_a_second_copy_of_its_records(form, name):
    st.convert(speech(), f"out/{name}")
    with pytest.raises(st.StokerError, match="lies in the folder that is written"):
        st.convert(getattr(st, f"read_{form}")("out"), f"{form}:out")


def test_a_dot_does_not_make_a_folder_a_file():
    assert st.convert(speech(), "webdataset:corpus-17.0") == ["corpus-17.0/data.tar"]
    assert st.convert(speech(), "ctf:train.txt") == ["train.txt"]


VIEWS = {
    "kaldi": [lambda: st.read_kaldi("out/feats.scp"), lambda: st.read_kaldi("out/feats.*.ark")],
    "htk": [lambda: st.read_htk("out/feats.scp"), lambda: st.read_mlf("out/*.mlf", "out/labels.1.states")],
    "ctf": [lambda: st.read_ctf("out/*.ctf")],
    "cbf": [lambda: st.read_cbf("out/*.cbf")],
    "webdataset": [lambda: st.read_webdataset("out/*.tar")],
    "parquet": [lambda: st.read_parquet("out")],
    "shar": [lambda: st.read_lhotse("out")],
}


def spoken():
    """Return records that Shar can hold."""
    import soundfile

    os.mkdir("audio")
    for i in range(6):
        soundfile.write(f"audio/{i}.flac", np.full(160 + i, i, np.int16), 16000)
    return st.read_audio("audio")


def test_shar_gets_a_saved_index(tmp_path):
    st.convert(spoken(), "shar:out", parts=2)
    assert len([*tmp_path.glob("out/*.index")]) == 1


def seen(view):
    try:
        return plain(view())
    except st.StokerError:
        return None


@pytest.mark.parametrize("form", VIEWS)
@pytest.mark.parametrize("fresh", [False, True])
def test_at_every_moment_the_destination_is_old_new_or_unreadable(monkeypatch, form, fresh):
    source = speech(6) if form != "shar" else spoken()
    if not fresh:
        st.convert(source, f"{form}:out", parts=2)
    moments, replace = [[*map(seen, VIEWS[form])]], os.replace

    def look(draft, final):
        replace(draft, final)
        folder, name = os.path.split(final)
        if folder == os.path.realpath("out") and name[0] != "." and not name.endswith(".index"):
            moments.append([*map(seen, VIEWS[form])])

    monkeypatch.setattr(os, "replace", look)
    st.convert(source, f"{form}:out", parts=2, shuffle=True)
    assert None not in moments[-1] and moments[-1] != moments[0] and len(moments) > 4
    for states in zip(*moments, strict=True):
        assert all(state in (states[0], states[-1], None) for state in states)


def test_a_failed_rerun_leaves_the_old_corpus_and_the_next_goes_on(tmp_path, monkeypatch):
    from stoker.formats.kaldi.tables.writer import KaldiWriter

    source = st.read_kaldi(write_features(tmp_path / "in.ark", 9))
    st.convert(source, "out/a.ark", parts=3)
    old, finish, calls = plain(st.read_kaldi("out/a.scp")), KaldiWriter.finish, itertools.count(1)
    monkeypatch.setattr(KaldiWriter, "finish", lambda self: 1 / (next(calls) - 3) and finish(self))
    with pytest.raises(ZeroDivisionError):
        st.convert(source, "out/a.ark", parts=3, shuffle=True)
    assert plain(st.read_kaldi("out/a.scp")) == plain(st.read_kaldi("out/a.*.ark")) == old
    assert (
        len(rewritten(tmp_path / "out", lambda: st.convert(source, "out/a.ark", parts=3, shuffle=True))) == 7
    )
    assert (
        next(calls) == 5 and len(os.listdir("out")) == 7 + 2
    )  # With the indexes of the scp and the archives.
    new = st.read_kaldi("out/a.scp")
    assert list(new.ids) != list(source.ids) and [plain([new[key]])[0] for key in source.ids] == old


def test_what_a_command_gives_is_read_again(tmp_path):
    import soundfile

    (tmp_path / "wav.scp").write_text("a cat a.wav |\n")
    for value in (100, -7):
        soundfile.write("a.wav", np.full(160, value, np.int16), 16000)
        st.convert(st.read_audio("wav.scp", allow_commands=True, read_headers=True), "out.ark")
        assert st.read_kaldi("out.ark")["a"]["data"][0] * 32768 == value


@pytest.mark.processes
@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_a_script_without_a_main_guard_is_told_so(tmp_path, method):
    (tmp_path / "script.py").write_text(
        f"import multiprocessing, stoker as st; multiprocessing.set_start_method({method!r}, force=True)\n"
        "st.convert(st.from_arrays(data=[1, 2]), 'a.ark', parts=2, jobs=2)"
    )
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert done.returncode and "StokerError" in done.stderr.splitlines()[-1]
    assert '__name__ == "__main__"' in done.stderr.splitlines()[-1]
