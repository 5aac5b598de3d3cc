"""Throttling, signed URLs, folders, and the stores other than plain HTTP, as mocks on loopback."""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from urllib.parse import parse_qs, urlsplit

import fsspec
import pytest

import stoker as st
from stoker.core import urls
from stoker.core.errors import ChangedFileError
from stoker.core.threads import map_on_threads
from stoker.io.files import expand, is_folder, list_folder, open_lists
from stoker.io.remote import client
from stoker.io.remote.client import Client
from tests.shards.test_remote import DATA, check_random_ranges, read, s3, url  # noqa: F401

# ruff: noqa: F811


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.delenv("STOKER_REMOTE_RETRIES")
    monkeypatch.setattr(client._process(), "quiet_until", {})  # A later server may get the same port.


def test_retry_after_is_honoured_and_logged(web, url, patient, caplog):
    files, web.mishaps = open_lists([url]), [(429, {"Retry-After": "0.4"}), *[503] * 8]
    start = time.monotonic()
    assert read(files, [5], 5) == DATA[5:10]
    assert time.monotonic() - start > 0.4
    [line] = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert "a.bin: the server answers 429" in line


def test_patience_has_an_end(web, url, patient, monkeypatch):
    files, web.mishaps = (
        open_lists([url]),
        [(503, {"Retry-After": formatdate(time.time() + 7200, usegmt=True)})],
    )
    with pytest.raises(st.StokerError, match=r"asks for a pause of 7\d\d\d s"):
        read(files, [5], 5)
    web.mishaps = ["drop"] * 99
    with pytest.raises(st.StokerError, match="7 attempts failed"):  # It has never answered.
        open_lists([url])
    monkeypatch.setenv("STOKER_REMOTE_RETRY_SECONDS", "0.2")
    web.mishaps = [503] * 99
    with pytest.raises(st.StokerError, match="503"):
        open_lists([url])


def test_closing_a_map_does_not_wait_out_an_outage(web, url, patient):
    files, web.mishaps = open_lists([url]), [(503, {"Retry-After": "500"})]
    results = map_on_threads(lambda i: i and read(files, [5], 5), range(2), 2)
    next(results)
    while web.mishaps:
        time.sleep(0.01)
    results.close()
    assert len(web.requests) == 2


def test_urls_go_out_as_given(web, url):
    query = "?name=f*%3DUTF-8%27%27a&type=a%2Fb&plus=%2B+%7e"
    web.mishaps = [None, url + query + "&again"]
    read(open_lists([url + query]), [0], 1)
    assert [path for path, _ in web.requests] == [f"/a.bin{query}"] * 2 + [f"/a.bin{query}&again"]
    (web.folder / "é 100%.bin").write_bytes(b"abc")
    assert open_lists([f"{web.url}/é 100%.bin"]).read_range(0).tobytes() == b"abc"


@pytest.mark.processes
def test_a_killed_process_leaves_no_copy(web, url):
    web.ranges = False
    (scratch := web.folder / "scratch").mkdir()
    code = f"import os, stoker.io.files as f; f.open_lists([{url!r}]).read_range(0); os.kill(os.getpid(), 15)"
    done = subprocess.run(
        [sys.executable, "-c", code], env={**os.environ, "TMPDIR": str(scratch)}, capture_output=True
    )
    assert done.returncode == -signal.SIGTERM and b"only whole files" in done.stderr
    assert not list(scratch.iterdir())


NAMES = ["top/a2", "top/a10", "top/sub/b", "top/sub/é f"]
HIDDEN = ["top/.hidden", "top/stoker-0123456789abcdef.index", "top-not/c"]


def check_folders(root):
    assert list_folder(f"{root}/top") == [f"{root}/{name}" for name in NAMES]
    assert (
        list_folder(f"{root}/top/", recursive=False)
        == expand(f"{root}/top/a*")
        == [f"{root}/{name}" for name in NAMES[:2]]
    )
    assert is_folder(f"{root}/top/") and not is_folder(f"{root}/top/a2")


def write_all(folder):
    for name in NAMES + HIDDEN:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(b"x")


def test_local_and_web_folders(web):
    write_all(web.folder)
    check_folders(web.folder)
    check_folders(web.url)


def test_s3_folders_signatures_and_writing(s3, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf["s3"], "requester_pays", True)
    for name in NAMES + HIDDEN:
        Client().put(f"s3://corpus/{name}", b"xyz")
    check_folders("s3://corpus")
    assert is_folder("s3://corpus/top") and not is_folder("s3://corpus/to")
    assert expand("s3://corpus/t*p/**/b") == ["s3://corpus/top/sub/b"]
    Client().put("s3://corpus/é +&.bin", b"xyz")
    files, s3.mishaps = open_lists(["s3://corpus/é +&.bin"]), [(503, {"Retry-After": "0.1"})]
    assert read(files, [1], 2) == b"yz"
    assert all(headers["x-amz-request-payer"] == "requester" for _, headers in s3.requests)
    monkeypatch.setitem(fsspec.config.conf["s3"], "anon", True)
    s3.mishaps = [403]
    with pytest.raises(st.FormatError, match="access is denied"):
        open_lists(["s3://corpus/top/a2"])
    assert "Authorization" not in s3.requests[-1][1]


def test_s3_follows_a_bucket_to_its_region(s3):
    s3.put("a", DATA[:99])
    s3.mishaps = [(301, {"x-amz-bucket-region": "eu-west-3"})]
    assert read(open_lists(["s3://corpus/a"]), [5], 5) == DATA[5:10]
    assert "/eu-west-3/s3/" in s3.requests[-1][1]["Authorization"]


def test_google_storage(web, url, monkeypatch):
    about = {"size": str(len(DATA)), "generation": "7", "etag": "first"}

    def route(path):
        query = parse_qs(urlsplit(path).query)
        assert path.startswith("/storage/v1/b/bucket/o/train%2Fa.bin")
        if "alt" not in query:
            return json.dumps(about).encode()
        return "/a.bin" if query["generation"] == [about["generation"]] else "/gone"

    web.route = route
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon", "endpoint_url": web.url})
    files = open_lists(["gs://bucket/train/a.bin"])
    about["etag"] = "after a change of metadata"
    assert read(files, [5], 5) == DATA[5:10] and len(web.requests) == 2 and files.unchanged()
    web.mishaps = [403] * 2
    with pytest.raises(st.StokerError, match="access is denied"):
        read(files, [5], 5)
    assert web.mishaps.pop() == 403
    about["generation"] = "8"
    with pytest.raises(ChangedFileError):
        read(files, [5], 5)


def test_the_hub_is_read_at_one_commit(web, url, monkeypatch):
    head = ["a" * 40]
    (web.folder / "b.bin").write_bytes(DATA[::-1])

    def route(path):
        if "/resolve/" in path:
            return "/a.bin" if "a" * 40 in path else "/b.bin"
        items = [{"type": "file", "oid": head[0], "size": len(DATA), "path": f"data/{n}.bin"} for n in "xy"]
        items = (
            items
            if path.partition("?")[0].endswith("/data")
            else [{"type": "directory", "oid": "", "path": "data"}]
        )
        return json.dumps(items if "/tree/" in path else {"id": "o/d", "sha": head[0]}).encode()

    web.route = route
    for name, value in {
        "HF_HOME": str(web.folder),
        "HF_ENDPOINT": web.url,
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": web.url, "token": "dummy"})
    names = [f"hf://datasets/o/d/data/{name}.bin" for name in "xy"]
    old, head[0] = open_lists(names), "b" * 40
    assert sum("/tree/" in path for path, _ in web.requests) == 1
    assert (read(open_lists(names), [5], 5), read(old, [5], 5)) == (DATA[::-1][5:10], DATA[5:10])
    assert (web.requests[-1][1]["Range"], web.requests[-1][1]["Authorization"]) == (
        "bytes=5-9",
        "Bearer dummy",
    )
    assert not old.unchanged()
    assert is_folder("hf://datasets/o/d") and expand("hf://datasets/o/d/data/*.bin") == names


def test_ftp_serves_several_threads(tmp_path):
    from pyftpdlib import authorizers, handlers, servers

    class Handler(handlers.FTPHandler):
        authorizer, auth_failed_timeout = authorizers.DummyAuthorizer(), 0.01

    Handler.authorizer.add_user("me", "hunter2", str(tmp_path))
    (tmp_path / "a.bin").write_bytes(DATA)
    write_all(tmp_path)
    server, stop = servers.FTPServer(("127.0.0.1", 0), Handler), threading.Event()

    def serve():
        while not stop.is_set():
            server.serve_forever(0.01, blocking=False, handle_exit=False)
        server.close_all()

    threading.Thread(target=serve, daemon=True).start()
    try:
        root = f"ftp://me:hunter2@127.0.0.1:{server.address[1]}"
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(check_random_ranges, [open_lists([f"{root}/a.bin"])] * 3, [8] * 3))
        check_folders(root)
        with pytest.raises(st.FormatError, match="access is denied") as caught:
            open_lists([f"{root}/a.bin".replace("hunter2", "hunter3")])
        assert "hunter" not in str(caught.value)
    finally:
        stop.set()


@pytest.mark.parametrize("tail", ["a.tar?name=UTF-8''a&sig=SECRET", "a b.tar?sig=SECRET", "a.tar?SECRET"])
def test_no_secret_is_left_in_a_message_or_an_id(tail):
    address = f"https://me:SE@SECRET@example.org/{tail}"
    assert (
        urls.redact(f"cannot read {address}: why")
        == f"cannot read https://example.org/{tail.split('?')[0]}?...: why"
    )
    assert "SECRET" not in str(st.StokerError(f"{address} is odd"))
    assert urls.public_name(address) == f"https://example.org/{tail.split('?')[0]}"
