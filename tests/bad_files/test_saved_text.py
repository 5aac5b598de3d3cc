"""Every text format, saved as people save it, reads as the clean file does or names the cause."""

from pathlib import Path

import numpy as np
import pytest

import stoker as st
from stoker.cntk.config import ConfiguredReader
from stoker.transforms import Normalize, Scale
from tests.bad_files import samples


def copied(source, **options):
    st.egs.copy(source, "ark:out", **options)
    return Path("out").read_bytes()


def with_mean(file):
    return st.read_images("a.png.map").transform(image=[Scale(3, 3), Normalize(file)])


TABLES = ("matrix-text", "vector-text", "ali-text", "post-text", "int-text", "float-text", "words")
FORMATS = {
    **{f"{name}.ark": (samples.kaldi, st.read_kaldi) for name in TABLES},
    "ranges.scp": (samples.kaldi, st.read_kaldi),
    "chain.txt.mdl": (samples.kaldi, lambda file: st.read_kaldi("ali.ark", pdfs_from=file)),
    "plain.txt": (samples.egs, lambda file: copied(f"ark:{file}")),
    "chain.txt": (samples.egs, lambda file: copied(f"ark:{file}")),
    "chain.scp": (samples.egs, lambda file: copied(f"scp:{file}")),
    "plain.scp": (samples.egs, lambda file: st.read_egs(f"scp:{file}")),
    "weights": (samples.egs, lambda file: copied("ark:chain.egs", weights=f"ark:{file}")),
    "a.scp": (samples.htk, st.read_htk),
    "times.mlf": (samples.htk, lambda file: st.read_mlf(file, "states")),
    "states": (samples.htk, lambda file: st.read_mlf("times.mlf", file)),
    "a.ctf": (samples.ctf, st.read_ctf),
    "text.cntk": (samples.configs, lambda file: ConfiguredReader(file).source()),
    "plain/map.txt": (samples.images, st.read_images),
    "base64/map.txt": (samples.images, st.read_images),
    "mean.xml": (samples.images, with_mean),
    "wav.scp": (samples.audio, st.read_audio),
    "cuts": (samples.audio, lambda file: st.read_audio("wav.scp", segments=file)),
    "text": (samples.audio, lambda file: st.read_kaldi_dir(".")),
    "nemo.jsonl": (samples.audio, st.read_audio),
    **dict.fromkeys(("brain.csv", "voice.tsv", "brain.json", "array.json"), (samples.lists, st.read_audio)),
    "mixed.jsonl": (samples.lists, st.read_lhotse),
}
HARMLESS = {
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "a byte order mark": lambda text: "\ufeff" + text,
    "blank lines": lambda text: text.replace("\n", "\n\n \n"),
    "trailing blanks": lambda text: text.replace("\n", " \t\n"),
    "no final newline": str.rstrip,
}
REFUSABLE = {
    "UTF-16": lambda text: text.encode("utf-16"),
    "carriage return": lambda text: text.replace("\n", "\r").encode(),
    "UTF-8": lambda text: text.encode("latin-1"),
}


def contents(result):
    if not isinstance(result, st.Source):
        return result
    return [
        (
            key,
            {
                name: np.asarray(x.toarray() if hasattr(x, "toarray") else x).tolist()
                for name, x in row.items()
            },
        )
        for key, row in zip(result.ids, result, strict=True)
    ]


@pytest.mark.parametrize("file", FORMATS)
def test_the_way_of_saving_makes_no_difference(file):
    write_samples, read = FORMATS[file]
    write_samples()
    text, clean = Path(file).read_text("utf-8"), contents(read(file))
    for name, save in HARMLESS.items():
        if (file, name) != ("chain.txt", "blank lines"):  # A blank line ends a graph.
            Path(file).write_bytes(save(text).encode())
            assert contents(read(file)) == clean, name
    for cause, save in REFUSABLE.items():
        Path(file).write_bytes(save(text))
        try:
            assert contents(read(file)) == clean, cause
        except st.FormatError as error:
            assert cause in str(error) or (write_samples, cause) == (samples.egs, "carriage return")
