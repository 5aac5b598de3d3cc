import bz2
import gzip
import io
import json
import lzma
import os
import pickle
import shutil
import subprocess
import sys
import tarfile
import threading

import numpy as np
import pytest
import soundfile

import stoker as st
from stoker.formats.webdataset import sequential as streaming
from stoker.formats.webdataset.names import expand_braces, shard_names
from tests.shards.tars import assert_holds, members_of, npy, read_all, samples, tar, write_shards


@pytest.fixture(params=["indexed", "streamed", "remote"])
def opened(request, tmp_path, monkeypatch):
    """Return a function that opens a tar, given as bytes or as members, in one of the three ways."""
    monkeypatch.setattr(streaming, "TABLE_BYTES", 20_000)
    monkeypatch.setattr(streaming, "BLOCK_BYTES", 3000)
    home = request.getfixturevalue("web").url if request.param == "remote" else tmp_path

    def open_tar(content, *args, **options):
        data = content if isinstance(content, bytes) else tar(content)
        (tmp_path / "a.tar").write_bytes(gzip.compress(data, 1) if request.param == "streamed" else data)
        return st.read_webdataset(f"{home}/a.tar", *args, **options)

    return open_tar


def ids(source):
    return [key for key, _ in read_all(source)]


@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_each_kind_of_tar(opened, form):
    truth = {
        f"{'é/' * (i % 3 * 20)}{'x' * 70}{key}": record for i, (key, record) in enumerate(samples(30).items())
    }
    truth |= samples(6, 1, longest=40_000)
    source = opened(tar(members_of(truth), form))
    assert_holds(read_all(source), truth)
    assert list(source.ids) == list(truth)
    assert [str(stream) for stream in source.streams.values()] == ["int64 ()", "float32 (frames, 3)", "text"]


@pytest.mark.parametrize("form", ["v7", "ustar", "gnu", "oldgnu", "posix"])
def test_tars_from_the_tar_command(opened, tmp_path, form):
    if b"GNU" not in subprocess.run(["tar", "--version"], capture_output=True).stdout:
        pytest.skip("needs GNU tar")
    (folder := tmp_path / "in" / "d.1").mkdir(parents=True)
    (folder / "a.txt").write_text("one")
    os.link(folder / "a.txt", folder / "b.txt")
    (folder / "c.txt").symlink_to("a.txt")
    command = ["tar", "c", f"--format={form}", "--sort=name", "-C", folder.parent, "."]
    source = opened(subprocess.run(command, capture_output=True, check=True).stdout)
    assert read_all(source) == [("./d.1/a", {"txt": "one"}), ("./d.1/b", {"txt": "one"})]


def test_sizes_above_what_octal_holds(tmp_path):
    for form in (tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
        info = tarfile.TarInfo("README")
        info.size = 9 << 30
        with open(tmp_path / "big.tar", "wb") as file:
            file.write(info.tobuf(form))
            file.seek(info.size, os.SEEK_CUR)
            file.write(tar([("a.txt", b"far")]))
        assert st.read_webdataset(tmp_path / "big.tar")["a"] == {"txt": "far"}


def test_names(opened):
    skipped = ["README", "__meta__/a.txt", "__a.b__", "d.1/._a.Seg.TXT", ".hidden.txt", "d.1/none"]
    members = [("d.1/A.Seg.TXT", b"x"), *((name, b"?") for name in skipped), ("d.1/A.cls", b"3\n")]
    assert read_all(opened(members)) == [("d.1/A", {"seg.txt": "x", "cls": 3})]


def test_dotted_ids(opened):
    members = [(f"{key}.{field}", b"1") for key in ("u1", "sp0.9-u1", "sp0.9-u2") for field in ("cls", "txt")]
    for fields in (None, ["cls", "txt"]):
        with pytest.raises(st.FormatError, match=r"has no field.*split='last'"):
            read_all(opened(members, fields))
    assert ids(opened(members, split="last")) == ["u1", "sp0.9-u1", "sp0.9-u2"]
    assert read_all(opened([("a.1.txt.gz", gzip.compress(b"x"))], split="last")) == [("a.1", {"txt.gz": "x"})]


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["b.txt", "c.txt", "c.cls", "b.cls"], "key 'b': this record has no field 'cls'.*adjacent"),
        (["b.txt", "b.cls", "b.TXT", "c.txt", "c.cls"], "key 'b': the field 'txt' occurs twice"),
    ],
)
def test_bad_records_raise_or_are_counted(opened, names, words):
    members = [(name, b"1") for name in ["a.txt", "a.cls", *names]]
    with pytest.raises(st.FormatError, match=words):
        read_all(opened(members))
    assert [key for key, _ in read_all(opened(members), on_error="skip")] == ["a", "c"]
    reader = st.Reader(opened(members, on_error="skip"), st.Sequences(9), shuffle=False)
    assert [batch.ids for batch in reader] == [["a", "c"]]
    assert reader.stats.left_out["bad"] >= 1


def test_a_link_to_nothing_is_reported(opened):
    with pytest.raises(st.FormatError, match=r"key 'b'.*hard link"):
        read_all(opened([("a.txt", b"x"), ("b.txt", {"type": tarfile.LNKTYPE, "linkname": "z.txt"})]))


def test_a_field_that_few_records_have_costs_no_record(opened, caplog):
    members = [*members_of(truth := samples(30)), ("s0/u29.json", b"1")]
    assert_holds(read_all(opened(members)), truth)
    assert "few records have the fields ['json']" in caplog.text
    with pytest.raises(st.FormatError, match=r"key 's0/u29'.*1\.npy.*split='last'"):
        read_all(opened([*members, ("s0/u29.1.npy", b"1")]))


@pytest.mark.parametrize("at", [0, 45, 90])
def test_an_odd_member_is_passed_over_or_blamed(opened, at):
    members = members_of(truth := samples(30))
    for note in ("README.md", "docs/License.TXT"):
        assert_holds(read_all(opened([*members[:at], (note, b"?"), *members[at:]])), truth)
    members = [*members[:at], ("stats.csv", b"?"), *members[at:]]
    with pytest.raises(st.FormatError, match="key 'stats': this record has no field"):
        read_all(opened(members))
    assert_holds(read_all(opened(members, on_error="skip")), truth)


def test_endings_in_capitals(opened):
    source = opened([("a.NPY", npy(np.ones(2))), ("a.TXT.GZ", gzip.compress(b"x")), ("a.Cls", b"1")])
    np.testing.assert_equal(read_all(source), [("a", {"npy": np.ones(2), "txt.gz": "x", "cls": 1})])


def test_joined_tars(opened):
    first, second = samples(20), samples(20, 1)
    assert_holds(read_all(opened(tar(members_of(first)) + tar(members_of(second)))), first | second)


@pytest.mark.parametrize("harm", ["at a header", "in a header", "in data", "flipped", "zeroed"])
def test_damage(opened, harm):
    data = tar(members_of(samples(30)), tarfile.GNU_FORMAT)
    at = tarfile.open(fileobj=io.BytesIO(data)).getmember("s0/u20.npy").offset  # noqa: SIM115
    harmed = {
        "at a header": data[:at],
        "in a header": data[: at + 100],
        "in data": data[: at + 520],
        "flipped": data[:at] + b"X" + data[at + 1 :],
        "zeroed": data[:at] + bytes(512) + data[at + 512 :],
    }[harm]
    with pytest.raises(st.FormatError, match=r"cut short|damaged") as caught:
        read_all(opened(harmed))
    assert caught.value.file.endswith("a.tar") and at <= caught.value.byte <= at + 520
    reader = st.Reader(opened(harmed, on_error="skip"), st.Sequences(99))
    assert sum(len(batch.ids) for batch in reader) == 20
    assert reader.stats.left_out["damaged shard ends"] == 1


@pytest.mark.parametrize("data", [b"", b"hello", b"<html>" * 999])
def test_what_is_no_tar(opened, data):
    with pytest.raises(st.FormatError, match=r"a\.tar, byte 0"):
        read_all(opened(data))


def test_arrays_of_other_types_and_orders(opened):
    x = np.arange(12.0).reshape(4, 3)
    forms = [
        npy(x),
        npy(x.astype(">f8")),
        npy(x.astype("i2")),
        npy(np.asfortranarray(x)),
        npy(x, version=(2, 0)),
    ]
    forms.append(b"\x93NUMPY\1\0" + (630).to_bytes(2, "little") + npy(x)[10:127].rjust(630) + x.tobytes())
    source = opened([*((f"{i}.npy", form) for i, form in enumerate(forms)), ("e.npy", npy(x[:0]))])
    np.testing.assert_equal([record["npy"] for _, record in read_all(source)], [x] * 6 + [x[:0]])
    frames = np.concatenate([batch["npy"].data for batch in st.Reader(source, st.Frames(5))])
    assert sorted(frames.tolist()) == sorted(x.tolist() * 6)


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (npy(np.ones((2, 4), "f4")), r"is float32 \(frames, 4\), but others are float32 \(frames, 3\)"),
        (npy(np.ones((9, 3), "f4"))[:-1], "needs 236 bytes for 9 frames, but has 235"),
        (npy(np.ones((9, 3), "f4")).replace(b"(9, 3), }" + b" " * 11, b"(999999999999, 3), }"), "needs"),
        (npy(np.array([{}])), "is not a .npy array of numbers"),
        (b"", "is not a .npy array of numbers"),
    ],
    ids=["shape", "cut", "huge", "pickled", "empty"],
)
def test_bad_arrays(opened, bad, words):
    good = npy(np.ones((2, 3), "f4"))
    with pytest.raises(st.FormatError, match=f"key 'a': the field 'npy' {words}"):
        read_all(opened([("a.npy", bad), ("b.npy", good), ("c.npy", good)]))


def test_decoding(opened):
    import cv2
    import msgpack
    import torch

    def written(write):
        write(stream := io.BytesIO())
        return stream.getvalue()

    x, pixels = np.arange(6).reshape(3, 2), np.arange(24, dtype="u1").reshape(2, 4, 3)
    fields = {
        "json": (b'{"a": [1]}', {"a": [1]}),
        "mp": (msgpack.packb({"a": 1}), {"a": 1}),
        "npz": (written(lambda file: np.savez(file, x=x)), {"x": x}),
        "one.npy": (npy(2.5), 2.5),
        "rgb.npy": (npy(pixels), pixels),
        "npy.gz": (gzip.compress(npy(x)), x),
        "txt.gz": (gzip.compress(b"\xef\xbb\xbfhi"), "hi"),
        "long.txt": (b"a" * 5000, "a" * 5000),
        "png": (cv2.imencode(".png", pixels[..., ::-1])[1].tobytes(), pixels),
        "pdf": (b"raw", b"raw"),
        "pkl": (pickle.dumps({1}), pickle.dumps({1})),
        "pth": (saved := written(lambda file: torch.save([1], file)), saved),
    }
    members = [(f"a.{name}", data) for name, (data, _) in fields.items()]
    np.testing.assert_equal(next(iter(opened(members))), {name: value for name, (_, value) in fields.items()})
    assert opened(members, ["pkl", "pth"], allow_pickle=True)["a"] == {"pkl": {1}, "pth": [1]}
    source = opened(members, {"n": "pdf", "t": "JSON"}, decode={"n": len, "t": "text"})
    assert read_all(source) == [("a", {"n": 3, "t": '{"a": [1]}'})]


@pytest.mark.parametrize("field", ["txt", "cls", "json", "npz", "ten", "txt.gz"])
def test_a_value_that_cannot_be_decoded(opened, field):
    with pytest.raises(st.FormatError, match=f"key 'a': the field '{field}'"):
        read_all(opened([(f"a.{field}", b"\xff" * 20)]))


def test_audio_of_either_field(opened):
    rng, members, truth = np.random.default_rng(0), [], {}
    for i, form in enumerate(["flac", "wav", "flac"]):
        sound = rng.integers(-999, 999, (3000 + i, 2), np.int16)
        soundfile.write(stream := io.BytesIO(), sound, 8000, format=form)
        members.append((f"{i}.{form}", stream.getvalue()))
        truth[str(i)] = {"flac": sound[:, 1] / np.float32(32768)}
    source = opened(members, ["flac;wav"], channel=1)
    assert_holds(read_all(source, st.Buckets(max_seconds=1)), truth)
    assert source.streams["flac"].rate == 8000


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(("counts", "world_size"), [([61], 4), ([3, 0, 40, 1, 17], 3)])
def test_any_shards_serve_any_ranks(tmp_path, pack, counts, world_size, monkeypatch):
    monkeypatch.setattr(streaming, "TABLE_BYTES", 20_000)
    monkeypatch.setattr(streaming, "BLOCK_BYTES", 3000)
    truth, packer = write_shards(tmp_path, counts, pack), st.Buckets(max_frames=150)
    source = pickle.loads(pickle.dumps(st.read_webdataset(tmp_path / "*.tar")))
    options = [
        {"rank": r, "world_size": world_size, "shuffle": True, "window_frames": 400}
        for r in range(world_size)
    ]
    assert_holds([pair for mine in options for pair in read_all(source, packer, **mine)], truth)
    assert len({sum(1 for _ in st.Reader(source, packer, **mine)) for mine in options}) == 1


@pytest.mark.parametrize("pack", [bytes, gzip.compress, lzma.compress, bz2.compress])
def test_compression_is_told_by_content(tmp_path, pack):
    truth = write_shards(tmp_path, [5, 6, 7, 8], lambda data: pack(data[:999]) + pack(data[999:]))
    for shards in (f"{tmp_path}/{{0..3}}.tar", f"pipe:cat {tmp_path}/{{0..3}}.tar"):
        assert ids(st.read_webdataset(shards)) == list(truth)
    joined = st.join(st.read_webdataset(shards), n=st.from_arrays(np.arange(26), ids=truth))
    assert joined["s1/u0"]["n"] == 5


@pytest.mark.parametrize("pack", [gzip.compress, lzma.compress, bz2.compress])
def test_damaged_compression(tmp_path, pack):
    write_shards(tmp_path, [9, 9], pack)
    data = (tmp_path / "1.tar").read_bytes()
    for harmed in (data[:-200], data[:-2], data[:500] + bytes(9) + data[509:]):
        (tmp_path / "1.tar").write_bytes(harmed)
        with pytest.raises(st.FormatError, match=r"1\.tar"):
            read_all(st.read_webdataset(tmp_path / "*.tar"))
    (tmp_path / "1.tar").write_bytes(data[:-200])
    assert 9 <= len(read_all(st.read_webdataset(tmp_path / "*.tar", on_error="skip"))) < 18


def test_a_failed_command(tmp_path):
    write_shards(tmp_path, [2])
    with pytest.raises(st.StokerError, match="exit status 3"):
        read_all(st.read_webdataset(f"pipe:cat {tmp_path}/0.tar; exit 3"))


def test_standard_input_and_named_pipes(tmp_path, monkeypatch):
    truth = write_shards(tmp_path, [9], gzip.compress)
    data = (tmp_path / "0.tar").read_bytes()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    os.mkfifo(fifo := tmp_path / "fifo")
    threading.Thread(target=fifo.write_bytes, args=(data,), daemon=True).start()
    for source in map(st.read_webdataset, ["-", fifo]):
        assert "npy" in source.streams
        assert_holds(read_all(source), truth)
        with pytest.raises(st.StokerError, match="only once"):
            read_all(source)


def test_many_shards_and_the_cached_index(tmp_path, monkeypatch):
    truth = write_shards(tmp_path, [2] * 70)
    assert list(st.read_webdataset(tmp_path / "*.tar").ids) == list(truth)
    monkeypatch.setattr("stoker.formats.webdataset.scanning.scan", None)
    assert_holds(read_all(st.read_webdataset(tmp_path / "*.tar")), truth)


def test_labels_of_remote_shards_cost_no_request(web):
    truth = write_shards(web.folder, [10, 10], longest=90_000)
    source = st.read_webdataset(f"{web.url}/{{0,1}}.tar")
    web.requests.clear()
    assert_holds(read_all(source, shuffle=True), truth)
    assert len(web.requests) <= 20


@pytest.mark.parametrize(
    "pattern",
    [
        "a{08..10}",
        "{3..1}",
        "{0..10..5}",
        "{a,b}{1..2}",
        "{a,b{1..3}}x",
        "{a}{1..2}",
        "{-2..02}",
        "{c..a}",
        "x{,y}",
        "{1..2",
    ],
)
def test_braces_as_in_a_shell(pattern):
    if not shutil.which("bash") or sys.platform == "darwin":
        pytest.skip("needs bash 4")
    assert (
        expand_braces(pattern)
        == subprocess.check_output(["bash", "-c", f"echo {pattern}"], text=True).split()
    )


def test_shard_names(monkeypatch):
    monkeypatch.setenv("WDS_HOME", "/data")
    assert shard_names("${HOME}/{1..2}.tar::pipe:cat *.tar") == [
        "/data/1.tar",
        "/data/2.tar",
        "pipe:cat *.tar",
    ]
    assert shard_names(["{1..2}::x"]) == ["{1..2}::x"]
    for shards, words in [("${UNSET}", "WDS_UNSET"), ([], "at least one"), ("{0..99999999999}", "limit")]:
        with pytest.raises(ValueError, match=words):
            shard_names(shards)
    with pytest.raises(st.FormatError, match=r"absent\.tar: cannot be read"):
        st.read_webdataset("absent.tar")


@pytest.mark.parametrize(
    "options",
    [
        {"split": "middle"},
        {"decode": {"txt": "?"}},
        {"decode": {"x": "text"}},
        {"fields": []},
        {"fields": ["npy;txt"]},
    ],
)
def test_bad_options(tmp_path, options):
    write_shards(tmp_path, [1])
    with pytest.raises(ValueError):
        st.read_webdataset(tmp_path / "0.tar", **options)


def test_shards_that_webdataset_wrote(peer_python, tmp_path):
    code = """import sys, json, numpy as np, webdataset as wds
with wds.TarWriter(sys.argv[1]) as writer:
    for i in range(9):
        x = np.arange(i * 2.0).reshape(i, 2)
        fields = {"npy": x, "cls": i, "txt": "ü", "json": [i], "ten": [x + 1, np.ones(3, "i2")]}
        writer.write({"__key__": f"d.1/{'é' * 60}{i}", **fields})
samples = wds.WebDataset(sys.argv[1], shardshuffle=False).decode()
records = {s["__key__"]: {k: v for k, v in s.items() if k[0] != "_"} for s in samples}
print(json.dumps(records, default=np.ndarray.tolist))"""
    theirs = json.loads(subprocess.check_output([peer_python, "-c", code, tmp_path / "a.tar"]))
    ours = dict(read_all(st.read_webdataset(tmp_path / "a.tar")))
    assert json.loads(json.dumps(ours, default=lambda value: value.tolist())) == theirs
