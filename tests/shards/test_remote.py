import logging
import multiprocessing
import os
import random
import traceback
import urllib.request
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import fsspec
import numpy as np
import pytest

import stoker as st
from stoker.core.errors import ChangedFileError
from stoker.core.strings import Strings
from stoker.io.files import Files, expand, open_lists, reading_lists
from stoker.io.index import Index, cached_index
from stoker.io.remote.cache import Spans
from tests.shards.servers import serving

DATA = np.random.default_rng(0).bytes(9_000_000)


@pytest.fixture
def url(web):
    (web.folder / "a.bin").write_bytes(DATA)
    return f"{web.url}/a.bin"


def read(files, offsets, sizes, file=0):
    offsets = np.array(offsets, np.int64)
    numbers, sizes = (np.broadcast_to(x, offsets.shape).astype(np.int64) for x in (file, sizes))
    return files.read(numbers, offsets, sizes)[0].tobytes()


def check_random_ranges(files, count=40):
    rng = np.random.default_rng(1)
    sizes = rng.choice([0, 1, 900, 70_000, 5_000_000], count, p=[0.1, 0.2, 0.4, 0.25, 0.05])
    offsets = rng.integers(0, len(DATA) - sizes + 1)
    found = read(files, offsets, sizes, rng.integers(0, len(files), count))
    assert found == b"".join(DATA[at : at + size] for at, size in zip(offsets, sizes, strict=True))
    assert files.read_range(0, len(DATA) - 5, 99).tobytes() == DATA[-5:]


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize(
    "lacks", [{}, {"ranges": False}, {"ranges": False, "length": False}, {"validator": None}], ids=str
)
def test_ranges_of_local_and_remote_files(web, url, lacks, cache, monkeypatch):
    vars(web).update(lacks)
    if cache:
        monkeypatch.setenv("STOKER_REMOTE_CACHE", str(web.folder / "cache"))
    files = open_lists([url, str(web.folder / "a.bin"), url + "?x=1"])
    assert files.sizes.tolist() == [len(DATA)] * 3
    check_random_ranges(files)
    assert files.read_range(0).tobytes() == DATA


def test_empty_missing_and_short_files(web, url):
    (web.folder / "empty").touch()
    files = Files.open([f"{web.url}/empty", f"{web.url}/absent", url])
    assert files.sizes.tolist() == [0, -1, len(DATA)]
    assert not len(files.read_range(0))
    with pytest.raises(st.FormatError, match="absent: cannot be read: there is no such file"):
        files.read_range(1)
    with pytest.raises(st.FormatError, match="only 3 remain"):
        read(files, [len(DATA) - 3], 4, file=2)


def test_near_ranges_are_one_request_and_far_ones_run_together(web, url):
    files, web.delay = open_lists([url]), 0.1
    web.requests.clear()
    assert read(files, range(99_000, -1, -1000), 1) == DATA[99_000::-1000]
    assert len(web.requests) == 1
    assert read(files, range(0, len(DATA), 300_000), 1) == DATA[::300_000]
    assert web.most_waiting > 5


def test_a_scan_reads_ahead(web, url):
    files = open_lists([url])
    blocks = [files.read_range(0, at, 5000)[:4000].tobytes() for at in range(0, len(DATA), 4000)]
    assert b"".join(blocks) == DATA
    assert len(web.requests) < 10


def test_kept_ranges_need_no_request_until_they_are_let_go(web, url):
    files, offsets = open_lists([url, url + "?b"]), np.arange(2_000_000, 8_000_000, 1000)
    with (
        files.keep(offsets * 0, offsets[::-1], offsets * 0 + 900),
        files.keep(*np.array([[1], [5], [10**9]])),
    ):
        assert (
            read(files, [7_000_000, 2_001_000], 900) == DATA[7_000_000:7_000_900] + DATA[2_001_000:2_001_900]
        )
        assert files.read_range(0, 3_000_000, 5).tobytes() == DATA[3_000_000:3_000_005]
        assert len(web.requests) == 3
        assert (
            read(files, [3_000_000, 7_999_899, 7_999_899], 2, [1, 0, 0])[:4]
            == DATA[3_000_000:3_000_002] + DATA[7_999_899:7_999_901]
        )
        assert len(web.requests) == 5
    read(files, [3_000_000], 1)
    assert len(web.requests) == 6


def test_spans_are_bounded():
    spans = Spans(10)
    for start in (0, 10, 20):
        spans.add(0, start, np.arange(start, start + 4, dtype=np.uint8))
    assert spans.find(0, 0, 1) is spans.find(0, 12, 3) is spans.find(1, 20, 1) is None
    assert spans.find(0, 11, 3).tolist() == [11, 12, 13]


def test_a_file_that_comes_only_whole_is_fetched_once(web, url):
    web.ranges = False
    files = open_lists([url])
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(check_random_ranges, [files] * 3))
    assert len(web.requests) == 2


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("mishap", ["drop", "cut", "hang", 503, 429])
def test_mishaps_are_overcome(web, url, mishap, ranges, monkeypatch):
    if mishap == "hang":
        monkeypatch.setenv("STOKER_REMOTE_TIMEOUT_SECONDS", "0.2")
    web.ranges, web.mishaps, state = ranges, [mishap], random.getstate()
    files = open_lists([url])
    web.mishaps = [mishap] * 2
    assert read(files, [1000], 2_000_000) == DATA[1000:2_001_000]
    assert not web.mishaps and random.getstate() == state


def test_retries_are_bounded_and_an_outage_is_no_bad_record(web, url, monkeypatch):
    monkeypatch.setenv("STOKER_REMOTE_RETRIES", "2")
    files, web.mishaps = open_lists([url]), [503] * 10
    for action in (lambda: read(files, [0], 1), lambda: Files.open([url])):
        with pytest.raises(st.StokerError, match=r"a\.bin: 3 attempts failed.*503") as caught:
            action()
        assert not isinstance(caught.value, st.FormatError)
    assert len(web.mishaps) == 4


@pytest.mark.parametrize("validator", ["ETag", "Last-Modified"])
@pytest.mark.parametrize("content", [DATA[::-1], b"short", None], ids=["same size", "cut", "deleted"])
def test_a_change_is_noticed(web, url, validator, content):
    web.validator, path = validator, web.folder / "a.bin"
    os.utime(path, (1e9, 1e9))
    files = open_lists([url])
    assert files.unchanged() and files.repeatable()
    path.write_bytes(content) if content else path.unlink()
    assert not files.unchanged()
    with pytest.raises(ChangedFileError, match="changed or was deleted"):
        read(files, [100], 10)


def builds(url, times=2):
    built = []

    def build():
        built.append(Index(Strings.of(["a"]), Files.open([url]), {}))
        return built[-1]

    for _ in range(times):
        assert read(cached_index("test", open_lists([url]), build).files, [7], 3) == DATA[7:10]
    return len(built)


def test_an_index_is_cached_while_the_server_vouches_for_the_file(web, url):
    assert builds(url) == 1
    os.utime(web.folder / "a.bin")
    assert builds(url) == 1
    web.validator = None
    assert builds(url) == 2


def test_the_disk_cache_serves_again_and_survives_damage(web, url, monkeypatch):
    monkeypatch.setenv("STOKER_REMOTE_CACHE", str(cache := web.folder / "cache"))
    assert open_lists([url]).read_range(0).tobytes() == DATA
    web.requests.clear()
    check_random_ranges(open_lists([url]))
    assert len(web.requests) == 1  # The stamp.
    for i, block in enumerate(cache.iterdir()):
        data = block.read_bytes()
        block.write_bytes([data[:5000] + b"damage" + data[5006:], data[:70_000], b""][i % 3])
    assert open_lists([url]).read_range(0).tobytes() == DATA
    (web.folder / "a.bin").write_bytes(DATA[::-1])
    assert read(open_lists([url]), [0], 9) == DATA[::-1][:9]


@pytest.mark.parametrize("ranges", [True, False])
def test_the_disk_cache_is_bounded(web, url, ranges, monkeypatch):
    web.ranges, cache = ranges, web.folder / "cache"
    cache.mkdir()
    (cache / "not ours").touch()
    monkeypatch.setenv("STOKER_REMOTE_CACHE", str(cache))
    monkeypatch.setenv("STOKER_REMOTE_CACHE_BYTES", "3e6")
    check_random_ranges(open_lists([url]))
    assert 0 < sum(path.stat().st_size for path in cache.iterdir()) <= 3e6
    assert (cache / "not ours").exists()


def test_a_cache_that_cannot_be_written_is_passed_by(url, web, monkeypatch, caplog):
    monkeypatch.setenv("STOKER_REMOTE_CACHE", str(web.folder / "a.bin" / "cache"))
    check_random_ranges(open_lists([url]))
    assert caplog.text.count("not cached") == 1


@pytest.mark.parametrize("mishap", [403, 404, 418, 503, "drop"])
def test_secrets_stay_out_of_errors_logs_and_caches(web, url, mishap, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG, "stoker")
    monkeypatch.setenv("STOKER_CACHE", str(web.folder / "cache"))
    monkeypatch.setenv("STOKER_REMOTE_CACHE", str(web.folder / "cache"))
    secret = "hunter2"
    signed = url.replace("//", f"//me:{secret}@") + f"?signature={secret}"
    assert builds(signed) == 2
    assert secret in web.requests[-1][0] and web.requests[-1][1]["Authorization"]
    files, web.mishaps = open_lists([signed]), [mishap] * 99
    for action in (lambda: read(files, [5_000_000], 1), lambda: open_lists([signed])):
        with pytest.raises(st.StokerError, match=r"a\.bin") as caught:
            action()
        assert secret not in "".join(traceback.format_exception(caught.value)) + caplog.text
    for path in (web.folder / "cache").iterdir():
        assert secret.encode() not in path.read_bytes() + path.name.encode()


def local_list():
    return reading_lists(open_lists([__file__]))


def test_a_remote_list_names_only_known_hosts(web, url, monkeypatch):
    with serving(web.folder) as other, reading_lists(open_lists([url])):
        assert Files.open([url]).sizes[0] > 0
        with pytest.raises(st.StokerError, match=f"add {other.url} to STOKER_REMOTE_ALLOW"):
            Files.open([url, f"{other.url}/a.bin"])
        assert not other.requests
        monkeypatch.setenv("STOKER_REMOTE_ALLOW", other.url)
        assert Files.open([f"{other.url}/a.bin"]).sizes[0] > 0


def test_credentials_do_not_go_to_a_host_that_only_a_list_names(web, url, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "https", {"headers": {"Authorization": "Bearer dummy"}})
    with pytest.raises(st.StokerError, match="would be sent the credentials"), local_list():
        Files.open([url])
    assert not web.requests
    open_lists([url])
    assert web.requests[0][1]["Authorization"] == "Bearer dummy"


def test_redirects_are_followed_but_not_to_a_metadata_address(web, url, monkeypatch):
    with serving(web.folder) as other:
        files, web.mishaps = open_lists([url]), [f"{other.url}/a.bin"]
        assert read(files, [5], 5) == DATA[5:10] and len(other.requests) == 1
    with serving(web.folder) as other:  # Loopback stands in for such an address.
        monkeypatch.setattr("stoker.io.remote.web._METADATA_SERVICES", ("127.0.0.1",))
        web.mishaps = [f"{other.url}/a.bin"]
        with pytest.raises(st.StokerError, match="metadata address"):
            read(files, [5], 5)
        assert not web.mishaps and not other.requests


def test_globs_and_file_urls(web, url):
    for name in ("b10.tar", "b2.tar"):
        (web.folder / name).touch()
    assert expand(f"{web.url}/b*.tar") == [f"{web.url}/b2.tar", f"{web.url}/b10.tar"]
    assert expand(f"{url}?a=*") == [f"{url}?a=*"]
    assert expand((web.folder / "a b").as_uri()) == [str(web.folder / "a b")]
    with pytest.raises(st.FormatError, match="no file matches"):
        expand(f"{web.url}/c*")


def test_another_protocol():
    fsspec.filesystem("memory").pipe("/corpus/a.bin", DATA)
    with pytest.raises(st.StokerError, match="a list may name only"), local_list():
        Files.open(["memory://corpus/a.bin"])
    files = open_lists(expand("memory://corpus/*.bin"))
    check_random_ranges(files)
    fsspec.filesystem("memory").pipe("/corpus/a.bin", DATA[::-1])
    with pytest.raises(st.FormatError, match="changed"):
        read(files, [0], 1)
    fsspec.filesystem("memory").rm("/corpus/a.bin")
    with pytest.raises(st.StokerError, match="not known"):
        open_lists(["unheard-of://a"])


@pytest.mark.processes
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_keep_the_settings(web, url, method, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "http", {"headers": {"Token": "dummy"}})
    files = open_lists([url])
    check_random_ranges(files)
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        pool.submit(check_random_ranges, files).result(60)
    check_random_ranges(files)
    assert all(headers["Token"] == "dummy" for _, headers in web.requests)


@pytest.fixture
def s3(tmp_path, monkeypatch):
    """A real S3 server behind our own, which adds the mishaps. `put(key, data)` stores an object."""
    from moto.server import ThreadedMotoServer

    store = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    store.start()
    port = store.get_host_and_port()[1]

    def put(key, data=b""):
        headers = {"Content-Type": "application/octet-stream", "Authorization": "AWS dummy:dummy"}
        address = f"http://127.0.0.1:{port}/{Path('corpus', key)}"
        urllib.request.urlopen(urllib.request.Request(address, data, headers, method="PUT")).close()

    with serving(tmp_path) as front:
        front.upstream, front.put = port, put
        monkeypatch.setenv("AWS_ENDPOINT_URL", front.url)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
        monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        monkeypatch.setitem(
            fsspec.config.conf, "s3", {"endpoint_url": front.url, "key": "own", "secret": "x"}
        )
        put("")
        yield front
    store.stop()


def test_s3(s3):
    for key in ("train/a.10", "train/a.9"):
        s3.put(key, DATA)
    s3.delay, s3.mishaps = 0.02, ["drop", 503]
    paths = expand("s3://corpus/train/a.*")
    assert paths == ["s3://corpus/train/a.9", "s3://corpus/train/a.10"]
    files, s3.mishaps = open_lists(paths), ["cut", "drop", 500, "cut"]
    check_random_ranges(files, 12)
    assert not s3.mishaps and builds(paths[0]) == 1
    assert all("Credential=own/" in headers["Authorization"] for _, headers in s3.requests)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        assert pool.submit(read, files, [3], 4).result(60) == DATA[3:7]
    for content in (DATA[::-1], b"short"):
        s3.put("train/a.9", content)
        with pytest.raises(st.FormatError, match="changed"):
            read(files, [100], 1)
    with pytest.raises(st.FormatError, match="no such file"):
        open_lists(["s3://corpus/train/absent"])
    s3.mishaps = [403]
    with pytest.raises(st.FormatError, match="access is denied"):
        open_lists(paths[:1])
