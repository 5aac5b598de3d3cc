import os
import stat

import pytest

from stoker.core.errors import StokerError
from stoker.io.output import Outputs, open_output


def test_files_appear_together_at_the_end(tmp_path):
    with Outputs() as outputs:
        with outputs.open(tmp_path / "a") as first:
            first.write(b"1")
        outputs.open(tmp_path / "b").write(b"2")
        assert not list(tmp_path.glob("[ab]"))
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a": b"1", "b": b"2"}


def test_an_error_leaves_the_old_file_and_nothing_else(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(StokerError, match="No such file"), Outputs() as outputs:
        outputs.open(tmp_path / "a").write(bytes(1 << 20))
        outputs.open(tmp_path / "no/b")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "old"}


def test_links_and_permissions_stay(tmp_path):
    (tmp_path / "real").touch(0o640)
    (tmp_path / "usual").touch()
    (tmp_path / "link").symlink_to("real")
    for name in ("link", "new"):
        with open_output(tmp_path / name) as stream:
            stream.write(b"x")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "real").read_bytes() == b"x"
    assert stat.S_IMODE((tmp_path / "real").stat().st_mode) == 0o640
    assert (tmp_path / "new").stat().st_mode == (tmp_path / "usual").stat().st_mode


def test_a_fifo_and_an_open_descriptor_are_written_directly(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    with open(os.open(tmp_path / "fifo", os.O_RDONLY | os.O_NONBLOCK), "rb") as fifo:
        with open_output(tmp_path / "fifo") as stream:
            stream.write(b"x")
        assert fifo.read() == b"x"
    with open(tmp_path / "open", "w+b") as file:
        with open_output(f"/dev/fd/{file.fileno()}") as stream:
            stream.write(b"y")
        assert os.pread(file.fileno(), 9, 0) == b"y"


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_names_the_file_and_keeps_the_others_back(tmp_path):
    with pytest.raises(StokerError, match=r"/dev/full: No space.*free some"), Outputs() as outputs:
        outputs.open(tmp_path / "a").write(b"x")
        outputs.open("/dev/full").write(b"x")
    assert not os.listdir(tmp_path)


def test_one_file_cannot_be_two_outputs(tmp_path):
    with pytest.raises(StokerError, match="twice"), Outputs() as outputs:
        outputs.open(tmp_path / "a")
        outputs.open(f"{tmp_path}/./a")
