"""Opening a large corpus again makes no array with an item for each record."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

import stoker as st
from stoker.source.base import table_of

COUNT = 1_100_000


def cbf():
    Path("a.ctf").write_text("".join(f"{i} |x 1 2 |y 3:2\n{i} |x 1 2\n" for i in range(COUNT)))
    st.convert(st.read_ctf("a.ctf"), "a.cbf")
    return lambda: st.read_cbf("a.cbf")


def htk():
    st.convert(st.from_arrays(x=[np.zeros((2, 2), np.float32)]), "a.htk")
    Path("a.scp").write_text("".join(f"{i}=a.htk[0,1]\n" for i in range(COUNT)))
    return lambda: st.read_htk("a.scp")


def parquet():
    lists = pa.ListArray.from_arrays(np.arange(COUNT + 1), np.zeros(COUNT))
    pq.write_table(pa.table({"text": ["a"] * COUNT, "x": lists}), "a.parquet", row_group_size=50_000)
    return lambda: st.read_parquet("a.parquet")


def segments_of_which_some_lack_text():
    soundfile.write("a.wav", np.zeros(32000), 16000)
    row = {"audio_filepath": "a.wav", "offset": 1, "duration": 1}
    lines = [json.dumps(row), *[json.dumps(row | {"text": "a"})] * 99]
    Path("a.jsonl").write_text("\n".join(lines * (COUNT // 100)))
    return lambda: st.read_audio("a.jsonl")


@pytest.mark.parametrize("write", [cbf, htk, parquet, segments_of_which_some_lack_text])
def test_memory_does_not_follow_the_records(write, tmp_path, monkeypatch, request):
    def reopen():
        return [column.places() for column in table_of(read()).columns.values()]

    monkeypatch.chdir(tmp_path)
    read = write()
    reopen()
    tracemalloc.start()
    request.addfinalizer(tracemalloc.stop)
    reopen()
    assert tracemalloc.get_traced_memory()[1] < 3 * COUNT
