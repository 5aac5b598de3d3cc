"""Where the commands do better than Kaldi's, and what surrounds them."""

import os
import re
import shlex
import signal
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from stoker import egs
from stoker.cli.egs import main
from stoker.core.errors import StokerError
from stoker.egs.draws import shuffle_in_place
from tests.egs.corpus import chain_egs, plain_egs

pytestmark = pytest.mark.usefixtures("data")


def run(command):
    return main(shlex.split(command))


def keys(table):
    return [eg.key for eg in egs.read(table)]


@pytest.mark.parametrize("command", ["copy", "shuffle", "subset", "merge --minibatch-size=1"])
@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("ark:cut", r"cut, byte \d+, key 'eg12': .*cut short"),
        ("ark:cut-key", r"cut-key, byte \d+: the data ends in a key"),
        ("ark:weights", r"weights, byte \d+, key 'eg00': expected an eg"),
        ("ark:cat chain plain |", r"key 'eg00': expected a chain eg, but found a plain one"),
        ("ark:cat chain; exit 3 |", r"'cat chain; exit 3' failed with exit status 3"),
        ("ark:gzip < chain |", "unzip it"),
        ("scp:chain", "not an scp"),
        ("scp:cut.scp", r"cut.scp, line 13: cut, byte \d+, key 'eg12'"),
    ],
)
def test_bad_input_is_named_and_leaves_the_output_alone(command, source, message, capfd):
    whole = Path("chain").read_bytes()
    Path("cut").write_bytes(whole[:-100])
    Path("cut-key").write_bytes(whole + b"eg1")
    Path("cut.scp").write_text(Path("chain.scp").read_text().replace("chain", "cut"))
    Path("out").write_text("old")
    before = sorted(os.listdir())
    assert run(f"{command} {shlex.quote(source)} ark,scp:out,out.scp") == 255
    assert re.search(f"^ERROR .*{message}", capfd.readouterr().err, re.MULTILINE)
    assert sorted(os.listdir()) == before and Path("out").read_text() == "old"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("copy ark:chain ark:out 'ark:| cat > /dev/null; exit 7'", "exit status 7"),
        ("copy ark:chain ark,scp:-,out", "archive that is a file"),
        ("copy --keep-proportion=-1 ark:chain ark:out", "number from 0"),
        ("copy --frame=0 ark:chain ark:out", "only from a plain eg"),
        ("copy --outputs=ark:names 'ark:sed s/output/outpux/ plain |' ark:out", "key 'eg00'.*nothing called"),
        ("copy '--weights=ark,s:sort -r weights |' ark:chain ark:out", "promises sorted keys"),
        ("copy '--weights=ark:echo eg00 heavy |' ark:chain ark:out", "key 'eg00'.*heavy"),
        ("copy '--weights=ark:cat weights weights |' ark:chain ark:out", "twice"),
        ("merge --minibatch-size=2 ark:merged ark:out", "merged already"),
        ("merge --multilingual-eg ark:chain ark:out", r"key 'eg00'.*\?lang=en"),
        ("shuffle --buffer-size=-1 ark:chain ark:out", "buffer size"),
    ],
)
def test_refusals(command, message, capfd):
    assert run(command) == 255
    assert re.search(message, capfd.readouterr().err) and not Path("out").exists()


@pytest.mark.parametrize("command", ["copy", "shuffle"])
def test_the_input_can_be_the_output(command):
    before = keys("ark:chain")
    assert run(f"{command} ark:chain ark:chain") == 0
    assert sorted(keys("ark:chain")) == before


@pytest.mark.parametrize(
    "name", ["chain.scp", "weights", "names", "conf", "chain.txt", "e2e.txt", "plain.txt"]
)
def test_files_saved_on_windows_read_the_same(name):
    source = f"ark:{name}" if name.endswith(".txt") else "scp:chain.scp"
    command = (
        f"copy --config=conf --keep-proportion=1 --weights=ark:weights --outputs=ark:names {source} ark:"
    )
    assert run(command + "clean") == 0
    text = Path(name).read_text().rstrip().replace("\n", "\n" if name.endswith(".txt") else "\n\n")
    Path(name).write_bytes(("\ufeff" + text.replace(" ", " \t").replace("\n", "\r\n")).encode())
    assert run(command + "out") == 0
    assert Path("out").read_bytes() == Path("clean").read_bytes()


def test_bare_carriage_returns_end_lines_and_utf_16_is_named():
    Path("weights").write_bytes(Path("weights").read_bytes().replace(b"\n", b"\r"))
    assert egs.copy("ark:chain", "ark:out", weights="ark:weights").written == 12
    Path("wide.scp").write_text(Path("chain.scp").read_text(), "utf-16")
    with pytest.raises(StokerError, match="UTF-16"):
        egs.copy("scp:wide.scp", "ark:out")


def test_one_closing_warning_counts_all_that_was_skipped(capfd):
    Path("some.scp").write_text(Path("chain.scp").read_text() + "lost nowhere:5\n")
    assert run("copy --weights=ark:weights --outputs=ark:names scp,p:some.scp ark:out") == 0
    assert re.search(
        r"WARNING .* skipped 3 \(read 13\): 1 .*weights; 1 .*outputs; 1 unreadable", capfd.readouterr().err
    )
    summary = egs.merge("ark:plain", "ark:out", minibatch_size=4)
    assert (summary.read, summary.written, summary.skipped.total()) == (14, 3, 2)


@pytest.mark.parametrize(
    "command",
    [
        "shuffle ark:chain",
        "shuffle --buffer-size=5 ark:plain",
        "subset --n=4 --randomize-order=false ark:chain",
    ],
)
def test_the_seed_decides(command):
    def result(seed):
        assert run(command.replace(" ", f" --srand={seed} ", 1) + " ark:out") == 0
        return keys("ark:out")

    assert result(2) == result(2) != result(3)


def test_a_whole_shuffle_does_not_depend_on_how_the_egs_arrive():
    for i, source in enumerate(["ark:chain", "ark:cat chain |", "scp:chain.scp", "scp,p:chain.scp"]):
        egs.shuffle(source, f"ark:out{i}", srand=4)
        assert Path(f"out{i}").read_bytes() == Path("out0").read_bytes()


def test_a_whole_shuffle_does_not_hold_a_file():
    Path("large").write_bytes(Path("merged").read_bytes() * 2000)
    tracemalloc.start()
    summary, peak = egs.shuffle("ark:large", "ark:/dev/null"), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert summary.written == 2000 * len(keys("ark:merged")) and peak < os.path.getsize("large") / 5


def test_a_long_shuffle_is_kaldis(kaldi_bin):
    egs.write("ark:one", plain_egs(1, frames=(1,)))
    body, order = Path("one").read_bytes().partition(b" ")[2], list(range(2**16))
    archive = b"".join(b"k%d! %s" % (i, body) for i in order)
    command = [kaldi_bin / "nnet3-shuffle-egs", "--srand=9", "ark:-", "ark:-"]
    shuffled = subprocess.run(command, input=archive, capture_output=True, check=True).stdout
    shuffle_in_place(order, 9)
    assert shuffled == b"".join(b"k%d! %s" % (i, body) for i in order)


def test_egs_queue_by_weight_and_label_dimension():
    examples = list(chain_egs(8, frames=(4,)))
    for i, eg in enumerate(examples):
        eg["output"].weight, eg["output"].label_dim = (1, 0.5)[i % 2], (12, 20)[i // 4]
    egs.write("ark:in", examples)
    egs.merge("ark:in", "ark:out", minibatch_size=2)
    merged = [(eg["output"].weight, eg["output"].label_dim) for eg in egs.read("ark:out")]
    assert merged == [(1, 12), (0.5, 12), (1, 20), (0.5, 20)]


def test_merging_keeps_derivative_weights_that_only_some_egs_have():
    first, second = chain_egs(2, frames=(4,))
    first["output"].deriv_weights, second["output"].deriv_weights = None, [0, 0.25, 0.5, 0.75]
    egs.write("ark:in", [first, second])
    egs.merge("ark:in", "ark:out", minibatch_size=2)
    assert next(egs.read("ark:out"))["output"].deriv_weights.tolist() == [1, 0, 1, 0.25, 1, 0.5, 1, 0.75]


def test_a_chain_eg_can_be_trimmed_and_renamed():
    egs.copy("ark:chain", "ark:out", outputs="ark:names", left_context=1, right_context=-1)
    eg, old = next(egs.read("ark:out")), next(egs.read("ark:chain"))
    assert eg.outputs[0].name == "output-0" and eg["input"].indexes[0, 1] == -1
    np.testing.assert_array_equal(eg["input"].matrix, old["input"].dense()[3:])


def test_trimming_takes_rows_in_any_order():
    eg = next(plain_egs(1))
    eg["input"].indexes = np.roll(eg["input"].indexes, 5, axis=0)
    egs.write("ark:in", [eg])
    egs.copy("ark:in", "ark:out", left_context=1)
    kept = eg["input"].dense()[eg["input"].indexes[:, 1] >= -1]
    np.testing.assert_array_equal(next(egs.read("ark:out"))["input"].matrix, kept)


def test_commands_in_an_scp_run_only_when_allowed():
    Path("one").write_bytes(Path("chain").read_bytes()[5:])
    Path("piped.scp").write_text("a cat one |\nb one\n")
    with pytest.raises(StokerError, match="allow_commands"):
        egs.copy("scp,p:piped.scp", "ark:out")
    assert run("copy scp:piped.scp ark:out") == 0 and keys("ark:out") == ["a", "b"]


def test_more_archives_than_stay_open():
    for i in range(150):
        os.symlink("chain", f"chain{i}")
    Path("many.scp").write_text("".join(f"k{i} chain{i % 150}:5\n" for i in range(300)))
    assert egs.copy("scp:many.scp", "ark:out").written == 300


@pytest.mark.parametrize(
    "command",
    [
        "copy --frame-shift=1 --weights=ark:weights --outputs=ark:names scp:plain.scp",
        "shuffle ark:chain",
        "subset ark:e2e",
    ],
)
def test_moving_bytes_loads_nothing_heavy(command):
    script = "import sys; from stoker.cli.egs import main; assert not main(sys.argv[1:]); print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script, *command.split(), "ark:out"], capture_output=True, text=True
    )
    assert done.returncode == 0 and not {"numpy", "numba", "typer", "rich", "dataclasses"} & set(
        done.stdout.split()
    )


def test_linked_commands_work_in_a_pipe(on_path):
    pipe = (
        "nnet3-chain-copy-egs ark:- ark:- ark:- < chain | nnet3-chain-shuffle-egs --buffer-size=1 ark:- ark:"
    )
    done = subprocess.run(pipe, shell=True, capture_output=True, check=True)
    assert done.stdout == Path("chain").read_bytes()
    assert b"LOG (nnet3-chain-copy-egs) read 13, wrote 13" in done.stderr


def test_a_terminated_command_leaves_no_file(on_path):
    os.mkdir("outputs")
    with subprocess.Popen(["nnet3-copy-egs", "ark:-", "ark:outputs/1"], stdin=subprocess.PIPE) as process:
        process.stdin.write(Path("plain").read_bytes() * 300)  # Far more than a pipe holds.
        while not os.listdir("outputs") and process.poll() is None:
            time.sleep(0.01)
        process.terminate()
        assert process.wait() == 128 + signal.SIGTERM
    assert not os.listdir("outputs")


def test_link_replaces_only_its_own_scripts(capfd):
    assert run("link bin") == run("link bin") == 0
    Path("bin/nnet3-merge-egs").write_text("Kaldi's own")
    assert run("link bin") == 255 and "not stoker's" in capfd.readouterr().err
    assert Path("bin/nnet3-merge-egs").read_text() == "Kaldi's own"


def test_help_and_echo(capfd):
    assert (run("--help"), run(""), run("sort"), run("merge ark:chain --help")) == (0, 1, 1, 0)
    assert "--minibatch-size" in capfd.readouterr().err
    run("copy --print-args=false ark:chain ark:out")
    assert "ark:chain" not in capfd.readouterr().err


@pytest.mark.parametrize(
    "command",
    [
        "copy scp:chain.scp ark:chain",
        "shuffle scp:chain.scp ark,scp:out,./chain.scp",
        "copy --weights=ark:weights ark:chain ark:weights",
        "subset scp:chain.scp ark:link",
        "merge --minibatch-size=1 scp:chain.scp ark:chain",
    ],
)
def test_only_a_whole_table_of_egs_may_be_written_over(data, capfd, command):
    Path("link").symlink_to("chain")
    before = {path: path.read_bytes() for path in data.iterdir()}
    assert main(command.split()) == 255 and "both read and written" in capfd.readouterr().err
    assert {path: path.read_bytes() for path in data.iterdir()} == before
    assert main(["shuffle", "scp:chain.scp", "ark,scp:chain,chain.scp"]) == 0
