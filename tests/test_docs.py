"""The manual's examples run, and its links lead somewhere."""

import gzip
import inspect
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import stoker as st
from tests.kaldi.writing import MADE_BY_KALDI, floats, matrices, write_table

ROOT = Path(__file__).parents[1]
PAGES = {
    str(page.relative_to(ROOT)): page for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.processes
@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if examples(page)])
def test_examples_run(name, tmp_path):
    (tmp_path / "example.py").write_text("\n".join(examples(PAGES[name])))
    done = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    text = re.sub(r"```.*?```|`[^`\n]*`", "", PAGES[name].read_text(), flags=re.DOTALL)
    targets = [
        target.partition("#")[0] for target in re.findall(r"\]\(([^)\s]+)\)", text) if "://" not in target
    ]
    assert [target for target in targets if not (PAGES[name].parent / target).exists()] == []


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"]))


def test_the_api_page_has_every_name_with_its_real_signature():
    text = PAGES["docs/api.md"].read_text()
    assert [
        name for name in (*st.__all__, *st.transforms.__all__) if not re.search(rf"[`.]{name}[`(]", text)
    ] == []
    for owner, name, shown in re.findall(r"^\| `(\w+\.)?(\w+)(\(.*?\))` ", text, re.MULTILINE):
        home = {"source.": st.Source, "reader.": st.Reader}.get(
            owner, st if name in st.__all__ else st.transforms
        )
        assert shown == signature(getattr(home, name))


def test_the_index_leads_to_every_page():
    linked = set(re.findall(r"\]\(([^)\s]+)\)", PAGES["docs/index.md"].read_text()))
    pages = {name.removeprefix("docs/") for name in PAGES if name.startswith("docs/")}
    assert pages - linked == {"index.md"}


def readme_program(number):
    names = {"st": st}
    exec(re.findall(r"```py\n(.*?)```", PAGES["README.md"].read_text(), re.DOTALL)[number], names)
    return names


def test_the_readmes_parquet_program_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    waves = [np.zeros(n, np.float32) for n in (8000, 8000 * 21)]
    corpus = st.from_arrays(audio=waves, text=["short", "long"])
    st.convert(corpus.transform(audio=st.transforms.Resample(8000, input_rate=8000)), "data/train-0.parquet")
    names = readme_program(0)
    assert (names["feats"].shape[::2], names["texts"]) == ((1, 80), ["short"])


def test_the_readmes_kaldi_program_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("data/train", "exp/tri"):
        (tmp_path / folder).mkdir(parents=True)
    feats = {key: floats(value) for key, value in matrices([9, 5], dim=80).items()}
    write_table(tmp_path / "data/train/feats.ark", feats)
    (tmp_path / "exp/tri/ali.1.gz").write_bytes(gzip.compress(b"utt0 1 2 3 4 5 6 7 8 9\nutt1 1 1 1 1 1\n"))
    shutil.copy(MADE_BY_KALDI / "gmm.mdl", "exp/tri/final.mdl")
    names = readme_program(1)
    assert (names["feats"].shape, names["labels"].shape) == ((2, 9, 80), (2, 9))
