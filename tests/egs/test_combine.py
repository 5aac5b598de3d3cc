import os
from pathlib import Path

import pytest

from stoker import egs
from stoker.cli.egs import main
from tests.egs.corpus import egs_directory, plain_egs


@pytest.fixture(autouse=True)
def languages(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    egs_directory(Path("en"), plain_egs(12, prefix="en"), "egs")
    egs_directory(Path("fr"), plain_egs(5, prefix="fr"), "egs")


def combine(arguments):
    return main(["combine_egs.sh", *arguments.split()])


def dealt():
    lists = [Path(f"out/egs.{i}.scp").read_text().splitlines() for i in range(1, 5)]
    return ["".join(line[0] for line in lines) for lines in lists]


def contents():
    return {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}


def test_blocks_go_to_the_language_with_most_left():
    assert combine("--block_size 2 --cmd queue.pl --lang2weight .5,2.0 2 en fr out") == 0
    assert dealt() == ["eeff", "eeee", "ffee", "eefee"]
    assert Path("out/egs.weight.1.ark").read_text() == "en00 .5\nen02 .5\nfr00 2.0\nfr02 2.0\n"
    assert (
        Path("out/combine.output.ark").read_text()
        == "en00 output-0\nen02 output-0\nfr00 output-1\nfr02 output-1\n"
    )
    assert [Path(f"out/info/{name}").read_text() for name in ("num_archives", "num_tasks")] == ["4\n", "2\n"]


def test_a_small_set_gets_smaller_blocks(caplog):
    assert egs.combine(["en", "fr"], "out").written == 17
    assert all(dealt()) and len("".join(dealt())) == 17 and "using blocks of 4" in caplog.text


def test_a_config_file_and_reruns():
    Path("conf").write_text("block_size=9  # Loses.\nlang2weight='1,3'\nother=1\n")
    assert combine("--block-size 2 --config conf 2 en fr out") == 0
    first = contents()
    assert dealt()[0] == "eeff" and first[Path("out/combine.weight.ark")].endswith(b" 3\n")
    assert combine("--stage 1 --config conf --block-size 3 2 en fr out") == 0
    assert contents() == first


def test_a_setting_that_a_later_language_lacks_only_warns(capfd):
    os.unlink("fr/info/left_context")
    assert combine("2 en fr out") == 0 and "left_context is missing" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "change", "message"),
    [
        ("--block-size=2 2 en fr out", None, "--name value"),
        ("--blocks 2 2 en fr out", None, "unknown option"),
        ("--block-size 0 2 en fr out", None, "at least 1"),
        ("--lang2weight a,b 2 en fr out", None, "2 weights"),
        ("--lang2weight 1 2 en fr out", None, "2 weights"),
        ("3 en fr out", None, "3 input directories"),
        ("2 en fr fr", None, "one of the inputs"),
        ("2 en de out", None, "de/info/num_archives"),
        ("2 en en out", None, "key 'en00'"),
        ("2 en fr out", ("fr/cmvn_opts", "--norm-vars"), "same settings"),
        ("2 en fr out", ("en/info/ivector_dim", "10"), "final.ie.id"),
        ("2 en fr out", ("en/info/num_archives", "99"), "too few"),
    ],
)
def test_errors_exit_with_1_and_write_nothing(arguments, change, message, capfd):
    if change:
        Path(change[0]).write_text(change[1])
    assert combine(arguments) == 1
    assert message in capfd.readouterr().err and not contents()
