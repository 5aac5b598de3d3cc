import json
import subprocess
import sys
import tarfile
import wave

import numpy as np
import pytest

from stoker.cli import main
from tests.kaldi.writing import MADE_BY_KALDI, alignment, floats, matrices, write_table


@pytest.fixture
def stoker(tmp_path, monkeypatch, capsys):
    """Run the command in a folder with a small corpus; return its output, or its one line of error."""
    monkeypatch.chdir(tmp_path)
    write_table(tmp_path / "feats.ark", {key: floats(value) for key, value in matrices().items()})
    write_table(
        tmp_path / "ali.ark",
        {key: alignment([1] * len(value)) for key, value in matrices([12, 3, 40]).items()},
    )

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["stoker", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code or capsys.readouterr().out

    return run


def test_demo(stoker):
    assert "400 rows" in stoker("demo")


def test_inspect_counts_and_draws_lengths(stoker):
    text = stoker("inspect", "scp:feats.scp", "ali.ark", "--pdfs-from", MADE_BY_KALDI / "gmm.mdl")
    assert "float32 (frames, 5); 64 frames, 3 to 40 a record" in text and "4 classes" in text
    assert "Joined by id: 3 records" in text and "39 - 42  ####" in text
    facts = json.loads(stoker("inspect", "--json", "feats.ark"))
    assert sum(count for *_, count in facts["streams"]["data"]["histogram"]) == facts["records"] == 4
    assert "shape [3, 5]" in stoker("inspect", "--key", "utt1", "ark:cat feats.ark |")


def test_inspect_reads_standard_input(stoker, tmp_path):
    command = [sys.executable, "-m", "stoker", "inspect", "ark:-"]
    assert (
        b"4 records"
        in subprocess.run(command, input=(tmp_path / "feats.ark").read_bytes(), capture_output=True).stdout
    )


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ([], "1 batches, 4 rows, 64 frames"),
        (["--frames", 10], "7 batches, 64 rows"),
        (["--size", 2, "--truncate", 20, "--no-shuffle"], "Truncated(slots=2, length=20)"),
    ],
)
def test_bench(stoker, options, said):
    assert said in stoker("bench", "x=feats.scp", *options)


def test_formats_are_told_by_name_or_content(stoker, tmp_path):
    import cv2

    for folder in ("pictures/cat", "sounds", "data"):
        (tmp_path / folder).mkdir(parents=True)
    cv2.imwrite("pictures/cat/a.png", np.zeros((4, 6, 3), np.uint8))
    with wave.open("sounds/a.wav", "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(800))
    with tarfile.open("shard", "w") as shard:
        shard.add("sounds/a.wav")
    files = {
        "rows.txt": "\ufeff0 |x 1 2\r\n",
        "labels": '#!MLF!#\n"a.lab"\n0 2 s 1\n.\n',
        "map.txt": "pictures/cat/a.png\t0\n",
        "htk.scp": "a=a.htk[0,0]\n",
        "data/feats.scp": (tmp_path / "feats.scp").read_text(),
        "a.cntk": "reader = [ readerType = CNTKTextFormatReader; file = rows.txt; "
        "input = [ x = [ dim = 2; format = dense ] ] ]",
        "utt2spk": "a b\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "a.htk").write_bytes(bytes.fromhex("00000001 000186a0 0004 0009 3f800000"))
    formats = [
        "ctf",
        "mlf",
        "images",
        "htk",
        "kaldi",
        "cntk",
        "kaldi",
        "htk",
        "images",
        "audio",
        "webdataset",
        "kaldi-dir",
        "audio",
    ]
    for name, wanted in zip(
        [*files, "a.htk", "pictures", "sounds", "shard", "data", "sounds/*.wav"], formats, strict=True
    ):
        assert json.loads(stoker("inspect", "--json", name))["format"] == wanted, name
        assert "1 batches" in stoker("bench", name)
    stoker("inspect", "pictures", "--plot", "grid.png")
    assert cv2.imread("grid.png").std() > 0


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["inspect", "nowhere.scp"], "nowhere.scp: cannot be read: No such file"),
        (["inspect", "nowhere.cntk"], "nowhere.cntk: No such file"),
        (["inspect", "scp:feats.ark"], "this is an archive"),
        (["inspect", "cbf:feats.ark"], "feats.ark"),
        (["inspect", "feats.ark", "--key", "x"], "no record has the id 'x'"),
        (["bench", "feats.ark", "ali.ark"], "have no partner"),
        (["bench", "feats.ark", "--max-frames", 20], "'utt2' has 40 frames"),
        (["bench", "feats.ark", "--frames", 2, "--size", 2], "choose one of"),
    ],
)
def test_a_mistake_gets_one_line(stoker, arguments, said):
    error = stoker(*arguments)
    assert error.startswith("error: ") and said in error and "\n" not in error


def test_a_missing_extra_names_the_install_command(stoker, tmp_path, monkeypatch):
    import stoker as st

    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install '.\[torch\]'"):
        st.Reader(st.read_kaldi("feats.ark"), st.Sequences(2), to="torch")


def test_convert(stoker, tmp_path):
    stoker("convert", "x=feats.scp", "y=feats.ark", "cbf:out", "--parts", 2, "--jobs", 2)
    assert sorted(path.name for path in tmp_path.glob("out/data*")) == ["data.1.cbf", "data.2.cbf"]
    assert json.loads(stoker("inspect", "--json", "out/*.cbf"))["streams"]["y"]["frames"] == 64


def test_check_lists_every_problem(stoker, tmp_path, capsys):
    assert stoker("check", "feats.scp") == "Read 4 records: no problems\n"
    records = matrices([12, 3, 41, 9, 5])
    records["utt1"][1, :2] = np.nan, np.inf
    scp = write_table(tmp_path / "feats.ark", {key: floats(value) for key, value in records.items()})
    scp.write_text(scp.read_text() + scp.read_text().splitlines()[0] + "\nutt5 gone.ark:3\n")
    labels = {f"utt{i}": alignment([1] * n) for i, n in enumerate([12, 3, 40, 9, 5, 2, 2])}
    write_table(tmp_path / "ali.ark", labels | {"utt3": labels["utt3"][:-5] + b"\5\0\0\0\0"})
    (tmp_path / "cut.ark").write_bytes((tmp_path / "feats.ark").read_bytes()[:-1])
    assert stoker("check", "feats.scp", "ali.scp", "cut.ark") == 1
    found = capsys.readouterr().out.splitlines()
    wanted = [
        "not finite: 'utt1': 2 values",
        "bad record: gone.ark, key 'utt5'",
        "duplicate id: feats.scp: 'utt0'",
        f"bad record: {tmp_path}/ali.ark, byte 323, key 'utt3'",
        "unreadable: cut.ark",
        "missing partner: 'utt6' is in ali.scp, but not in feats.scp",
        "length mismatch: 'utt2' has 41 frames in feats.scp, but 40 in ali.scp",
        "Read 14 records: 1 not finite, 2 bad record,",
    ]
    assert [line[: len(start)] for line, start in zip(found, wanted, strict=True)] == wanted


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "is empty"),
        (b"\0B<TransitionModel> ", "--pdfs-from"),
        (b"<TransitionModel> \n", "--pdfs-from"),
        (b"\x89PNG\r\n", "Name its folder"),
        (b"PK\3\4", "zip file"),
        (b'<?xml version="1.0"?>\n', "XML"),
    ],
)
def test_a_file_that_is_no_corpus_is_named_for_what_it_is(stoker, tmp_path, content, said):
    (tmp_path / "file").write_bytes(content)
    assert said in stoker("inspect", "file")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["inspect", "feats.ark", "--bogus"], "stoker inspect --help"),
        (["bench", "feats.ark", "--size", 0], "--size"),
        (["inspect", "feats.ark", "--key"], "--key"),
        (["check"], "SOURCE"),
        (["insepct"], "stoker --help"),
    ],
)
def test_a_wrong_option_gets_one_line(stoker, capsys, arguments, said):
    assert stoker(*arguments) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and said in line


def test_help_and_version(stoker):
    assert stoker() == stoker("-h") == stoker("--help") and "inspect" in stoker()
    assert stoker("--version").startswith("stoker 0.")


def test_a_folder_of_images_of_several_sizes_needs_no_classes(stoker, tmp_path):
    import cv2

    (tmp_path / "pictures").mkdir()
    for side in (4, 9):
        cv2.imwrite(f"pictures/{side}.png", np.zeros((side, 6, 3), np.uint8))
    assert list(json.loads(stoker("inspect", "--json", "pictures"))["streams"]) == ["image"]
    assert "2 rows" in stoker("bench", "pictures")


def test_a_logo_does_not_make_a_repository_a_folder_of_images(stoker, tmp_path):
    stoker("convert", "feats.ark", "parquet:repository/data")
    (tmp_path / "repository/logo.png").touch()
    assert json.loads(stoker("inspect", "repository", "--json"))["format"] == "parquet"
    (tmp_path / "page").write_text('<!DOCTYPE html> <a href="a.tar">a</a>')
    assert "a web page" in stoker("inspect", "page")


def test_a_record_with_nan_gives_valid_json(stoker, tmp_path):
    (tmp_path / "nan.ark").write_text("a [\n 1 nan\n inf 3 ]\n")
    (tmp_path / "counts.ark").write_text("a 7\n")
    facts = json.loads(stoker("inspect", "--json", "--key", "a", "nan.ark", "counts.ark"))
    matrix, count = (source["streams"]["data"] for source in facts["sources"])
    assert (matrix["range"], matrix["not_finite"], count) == ([1, 3], 2, {"value": 7})


@pytest.mark.processes
def test_a_closed_pipe_ends_the_command_quietly(stoker, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    command = [sys.executable, "-m", "stoker", "inspect", "feats.ark"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 1)


def test_a_kind_says_what_a_kaldi_table_holds(stoker, tmp_path):
    (tmp_path / "digits").write_text("a 1 2\nb 3\n")
    for prefix, kind in (("", "integer"), ("text:", "text"), ("text:ark:", "text")):
        assert json.loads(stoker("inspect", "--json", f"{prefix}digits"))["streams"]["data"]["kind"] == kind


def test_check_shows_no_password(stoker, tmp_path, capsys):
    from tests.shards.servers import serving

    with serving(tmp_path) as web:
        assert stoker("check", f"{web.url}/feats.ark".replace("://", "://me:secret@"), "ali.ark") == 1
    said = capsys.readouterr().out
    assert "missing partner: 'utt3'" in said and "secret" not in said


def write_speech(folder):
    import soundfile

    lines = []
    for i, rate in enumerate([8000, 16000, 16000]):
        soundfile.write(folder / f"{i}.flac", np.sin(np.arange(rate * (i + 1)) / 9) / 2, rate)
        lines.append({"audio_filepath": f"{i}.flac", "text": "$a$ b", "speaker": f"s{i % 2}"})
    (folder / "all.jsonl").write_text("\n".join(map(json.dumps, lines)))


def test_inspect_shows_hours_rates_and_speakers(stoker, tmp_path):
    write_speech(tmp_path)
    stoker("convert", "all.jsonl", "parquet:out")
    for source in ("all.jsonl", "out", "out/data.parquet"):
        text = stoker("inspect", source)
        assert "8000 Hz (1), 16000 Hz (2)" in text and "(0.00 h, or 6.0 s)" in text and "2 speakers" in text
        assert "no problems" in stoker("check", source)
    assert list(json.loads(stoker("inspect", "out", "--json", "--column=text"))["streams"]) == ["text"]


def test_a_record_is_drawn_after_the_transforms_of_a_script(stoker, tmp_path, monkeypatch):
    from matplotlib.figure import Figure

    write_speech(tmp_path)
    (tmp_path / "train.py").write_text(
        "import stoker as st; from stoker.transforms import Fbank, Resample\n"
        "def corpus(): return st.read_audio('all.jsonl').transform(audio=[Resample(8000), Fbank(23)])"
    )
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, *a, **k: (figures.append(self), save(self, *a, **k)))
    monkeypatch.setattr(sys, "path", [*sys.path])
    stoker("inspect", "all.jsonl", "--plot=wave.png")
    stoker("inspect", "python:train.py:corpus", "--key=1", "--plot=feats.png")
    wave, feats = (figure.axes[0] for figure in figures)
    assert wave.get_xlim() == (0, 1) and wave.lines[0].get_ydata().max() == pytest.approx(0.5, abs=0.01)
    assert feats.images[0].get_array().shape == (23, 198) and (tmp_path / "feats.png").stat().st_size
    assert "no source" in stoker("inspect", "python:train.py:nothing")


def test_compile(stoker, monkeypatch):
    monkeypatch.setattr("stoker.core.compiling.compile_kernels", lambda: 7)
    assert stoker("compile") == "7 kernels are ready\n"


def test_another_package_adds_a_format(tmp_path):
    (info := tmp_path / "lines-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: lines\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[stoker.formats]\nmy-lines = my_lines:FORMAT\n")
    (tmp_path / "my_lines.py").write_text(
        "import stoker; from stoker.formats.registry import Format; from stoker.formats.writing import Writer\n"
        "FORMAT = Format('my_lines:read', name='[.]lines', writer='my_lines:Lines', ending='.lines')\n"
        "def read(path): return stoker.from_arrays(text=open(path).read().split())\n"
        "class Lines(Writer):\n"
        "    name, holds = 'lines', classmethod(lambda cls, stream: stream.kind == 'text')\n"
        "    def encode(self, portion): return ' '.join(portion.values('text')).upper().encode()\n"
    )
    (tmp_path / "a.lines").write_text("x y")
    program = "import stoker, stoker.cli; assert len(stoker.read_my_lines('a.lines')) == 2; stoker.cli.main()"
    subprocess.run([sys.executable, "-c", program, "convert", "a.lines", "b.lines"], cwd=tmp_path, check=True)
    assert (tmp_path / "b.lines").read_text() == "X Y"


def test_the_commands_take_shar_lhotse_and_csv_lists(stoker, tmp_path):
    from tests.audio.making import jsonl, lhotse_recording

    write_speech(tmp_path)
    (tmp_path / "list.csv").write_text("ID,wav,wrd\na,$data_root/1.flac,x\nb,$data_root/2.flac,y\n")
    stoker("convert", "list.csv", "shar:shar", "--root", tmp_path, "--parts=2")
    stoker("convert", "shar", "webdataset:tars")
    jsonl(tmp_path / "train.jsonl", [lhotse_recording(tmp_path / "1.flac", 32000, 16000)])
    said = [
        {"id": key, "recording_id": "1", "start": i, "duration": 1, "text": key} for i, key in enumerate("ab")
    ]
    jsonl(tmp_path / "said.jsonl", said)
    for source in (
        ["list.csv", "--root", "."],
        ["shar"],
        ["tars"],
        ["train.jsonl", "--supervisions=said.jsonl"],
    ):
        assert "2 records" in (text := stoker("inspect", *source)) and "16000 Hz" in text
        assert "no problems" in stoker("check", *source) and "2 rows" in stoker("bench", *source)
    assert "saved" in stoker("index", "--save", "tars")
    assert "saved" in stoker("index", "--save", "feats.ark")
    assert "no index can be saved, since commands give its data" in stoker(
        "index", "--save", "ark:cat feats.ark |"
    )
