"""Bad records, and files that change during an epoch, in each format."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import stoker as st
from stoker.cli.check import check_sources
from stoker.cli.sources import Opened, Opening
from tests.audio import making as sounds
from tests.bad_files import samples
from tests.ctf.plain import cbf_bytes
from tests.htk import writers
from tests.images import making as pictures
from tests.kaldi import writing
from tests.shards import tars

IDS = ["0", "1", "2"]
FRAMES = {key: np.full((3, 2), int(key) + 1.5, np.float32) for key in IDS}


def cut(file):
    os.truncate(file, os.path.getsize(file) - 9)


def kaldi():
    writing.write_table(Path("a.ark"), {key: writing.floats(x) for key, x in FRAMES.items()})


def kaldi_directory():
    kaldi()
    os.rename("a.scp", "feats.scp")
    samples.write("text", "0 zero\n1 one\n2 two\n")


def egs():
    examples = list(st.egs.read(f"ark:{samples.EGS / 'chain'}"))[:3]
    for example, key in zip(examples, IDS, strict=True):
        example.key = key
    st.egs.write("ark,scp:a.egs,a.scp", examples)


def htk():
    for key, x in FRAMES.items():
        writers.write_htk(Path(f"{key}.htk"), x)


def cbf():
    samples.write("a.cbf", cbf_bytes([("x", True, [np.eye(300)[[255 + i]] / 2 for i in range(3)])]))


def images(kind):
    pictures.write_map(Path(), [pictures.encoded(pictures.picture(i, 4, 4 + i)) for i in range(3)], kind)


def audio(ending):
    for i in range(3):
        sounds.write(Path(f"{i}.{ending}"), 9000, seed=i)


def manifest():
    audio("wav")
    sounds.jsonl(Path("a.jsonl"), [{"audio_filepath": f"{key}.wav"} for key in IDS])


def shard():
    members = [
        (f"{key}.{field}", x) for key in IDS for field, x in (("npy", tars.npy(FRAMES[key])), ("cls", b"7"))
    ]
    samples.write("a.tar", tars.tar(members))


class Format(NamedTuple):
    write: Callable  # The records of IDS.
    source: str  # As on the command line.
    file: str  # The one that holds the last record.
    spoil: Callable = cut  # Makes that record bad.


def _swap(old, new):
    return lambda file: Path(file).write_bytes(new.join(Path(file).read_bytes().rsplit(old, 1)))


FORMATS = {
    "kaldi": Format(kaldi, "scp:a.scp", "a.ark"),
    "kaldi-dir": Format(kaldi_directory, ".", "a.ark"),
    "egs": Format(egs, "egs:scp:a.scp", "a.egs"),
    "htk": Format(htk, "htk:*.htk", "2.htk"),
    "mlf": Format(
        lambda: samples.write("a.mlf", "#!MLF!#\n" + "".join(f'"{key}"\n0 3 s {key}\n.\n' for key in IDS)),
        "a.mlf",
        "a.mlf",
        _swap(b"0 3", b"1 3"),
    ),
    "ctf": Format(
        lambda: samples.write("a.ctf", "0 |x 1 2\n1 |x 3 4\n2 |x 5 6\n"), "a.ctf", "a.ctf", _swap(b"6", b"?")
    ),
    "cbf": Format(cbf, "a.cbf", "a.cbf", _swap(b"\0\0\0\x3f\1\1", b"\0\0\0\x3f\1\2")),
    "images": Format(lambda: images("plain"), "images:map.txt", "2.img"),
    "zip": Format(lambda: images("stored"), "images:map.txt", "a.zip", _swap(b"IDAT", b"IDAX")),
    "base64": Format(lambda: images("base64"), "map.txt", "map.txt", _swap(b"iVBOR", b"iV!OR")),
    **{end: Format(lambda end=end: audio(end), f"*.{end}", f"2.{end}") for end in ("wav", "flac", "ogg")},
    "manifest": Format(manifest, "a.jsonl", "2.wav"),
    "npy-in-tar": Format(shard, "a.tar", "a.tar", _swap(b"(3, 2)", b"(9, 2)")),
    "class-in-tar": Format(shard, "a.tar", "a.tar", _swap(b"7" + bytes(511), b"x" + bytes(511))),
}


@pytest.fixture(params=FORMATS)
def form(request):
    FORMATS[request.param].write()
    return FORMATS[request.param]


def reader(form, **options):
    return st.Reader(
        Opened(form.source, Opening()).source, st.Sequences(1), shuffle=False, threads=0, **options
    )


def test_a_bad_record_is_raised_or_skipped_with_ranks_in_step(form):
    form.spoil(form.file)
    with pytest.raises(st.FormatError) as caught:
        list(reader(form))
    assert caught.value.key == "2" and form.file in str(caught.value)
    skipping = reader(form, on_error="skip")
    assert [key for batch in skipping for key in batch.ids] == IDS[:2]
    assert [error.key for error in skipping.stats.skipped] == ["2"]
    with pytest.raises(st.FormatError, match="max_errors=0"):
        list(reader(form, on_error="skip", max_errors=0))
    source = Opened(form.source, Opening()).source
    ranks = [list(st.Reader(source, st.Sequences(2), on_error="skip", rank=r, world_size=2)) for r in (0, 1)]
    assert len(ranks[0]) == len(ranks[1])
    assert sorted(key for batches in ranks for batch in batches for key in batch.ids) == IDS[:2]


def test_check_lists_the_bad_record_and_no_other(form, capsys):
    assert check_sources([form.source], Opening()) == 0
    form.spoil(form.file)
    assert check_sources([form.source], Opening()) == 1
    assert "key '2'" in capsys.readouterr().out


def overwrite(file):
    Path(file).write_bytes(Path(file).read_bytes()[::-1])


def exchange(file):
    Path("other").write_bytes(Path(file).read_bytes()[::-1])
    os.replace("other", file)


@pytest.mark.parametrize("change", [cut, overwrite, exchange, os.remove])
@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_file_that_changes_during_an_epoch_is_named(form, change, on_error):
    batches = iter(reading := reader(form, on_error=on_error))
    next(batches)
    change(form.file)
    if form.source == "a.mlf":  # Its index holds the labels themselves.
        assert [batch["data"].data.tolist() for batch in batches] == [[[1] * 3], [[2] * 3]]
    elif change is os.remove and on_error == "skip":
        kept, lost = [key for batch in batches for key in batch.ids], reading.stats.skipped
        assert kept + [error.key for error in lost] == IDS[1:] and lost[-1].file.endswith(form.file)
    else:
        problem = "No such file" if change is os.remove else "changed after it was indexed"
        with pytest.raises(st.FormatError, match=f"{form.file}.*{problem}"):
            list(batches)


def test_check_does_not_pass_an_empty_table(capsys):
    Path("a.ark").touch()
    assert check_sources(["a.ark"], Opening()) == 1
    assert "a.ark has no records" in capsys.readouterr().out


def test_a_line_too_damaged_to_have_an_id_is_named_by_its_number():
    manifest()
    Path("a.jsonl").write_text(Path("a.jsonl").read_text() + "{\n")
    with pytest.raises(st.FormatError, match=r"^a.jsonl, line 4: ") as caught:
        st.Reader(st.read_audio("a.jsonl"), st.Sequences(1))
    assert caught.value.key is None


def test_a_tar_of_which_nothing_is_left_after_skipping_says_so():
    samples.write("a.tar", tars.tar([("a.cls", b"1")])[:600])
    with pytest.raises(st.StokerError, match=r"no records.*damaged shard"):
        st.Reader(st.read_webdataset("a.tar", on_error="skip"), st.Sequences(1))
