"""Turn speech, sequence and image corpora into training batches.

Names load on first use, so importing the package costs nothing.
"""

TYPE_CHECKING = False  # Importing `typing` would slow the egs commands down.
if TYPE_CHECKING:
    from stoker import chain as chain
    from stoker import cntk as cntk
    from stoker import egs as egs
    from stoker import huggingface as huggingface
    from stoker import lightning as lightning
    from stoker import speechbrain as speechbrain
    from stoker import transforms as transforms
    from stoker.core.batch import Batch as Batch
    from stoker.core.errors import FormatError as FormatError
    from stoker.core.errors import StokerError as StokerError
    from stoker.corpora.audio import read_audio as read_audio
    from stoker.corpora.kaldi_dir import read_kaldi_dir as read_kaldi_dir
    from stoker.corpora.lhotse import read_lhotse as read_lhotse
    from stoker.corpora.parquet import from_dataset as from_dataset
    from stoker.corpora.parquet import read_parquet as read_parquet
    from stoker.formats.cbf import read_cbf as read_cbf
    from stoker.formats.ctf import read_ctf as read_ctf
    from stoker.formats.htk import read_htk as read_htk
    from stoker.formats.htk import read_mlf as read_mlf
    from stoker.formats.images import read_images as read_images
    from stoker.formats.kaldi.egs.source import read_egs as read_egs
    from stoker.formats.kaldi.tables.source import read_kaldi as read_kaldi
    from stoker.formats.webdataset import read_webdataset as read_webdataset
    from stoker.jobs.convert import convert as convert
    from stoker.jobs.executors import indexing as indexing
    from stoker.jobs.write_kaldi import write_kaldi as write_kaldi
    from stoker.plan.packers import Buckets as Buckets
    from stoker.plan.packers import Frames as Frames
    from stoker.plan.packers import Packed as Packed
    from stoker.plan.packers import Sequences as Sequences
    from stoker.plan.packers import Truncated as Truncated
    from stoker.reader.reader import Reader as Reader
    from stoker.source.arrays import from_arrays as from_arrays
    from stoker.source.base import Source as Source
    from stoker.source.compose import concat as concat
    from stoker.source.compose import join as join
    from stoker.source.mixing import mix as mix
    from stoker.source.sequential import from_iterable as from_iterable

__version__ = "0.2.0"

_SUBMODULES = ("chain", "cntk", "egs", "huggingface", "lightning", "speechbrain", "transforms")
_HOMES = {  # The `read_` functions are in the table of formats.
    "Batch": "core.batch",
    "Buckets": "plan.packers",
    "FormatError": "core.errors",
    "Frames": "plan.packers",
    "Packed": "plan.packers",
    "Reader": "reader.reader",
    "Sequences": "plan.packers",
    "Source": "source.base",
    "StokerError": "core.errors",
    "Truncated": "plan.packers",
    "concat": "source.compose",
    "convert": "jobs.convert",
    "from_arrays": "source.arrays",
    "from_dataset": "corpora.parquet",
    "from_iterable": "source.sequential",
    "indexing": "jobs.executors",
    "join": "source.compose",
    "mix": "source.mixing",
    "write_kaldi": "jobs.write_kaldi",
}

if not TYPE_CHECKING:  # Type checkers would take any misspelt name for granted.

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name in _SUBMODULES:
            return import_module(f"stoker.{name}")
        if name == "__all__":
            from stoker.formats.registry import BUILT_IN

            readers = [f"read_{form.replace('-', '_')}" for form, row in BUILT_IN.items() if row.reader]
            return [*_HOMES, *readers, "transforms"]
        value = getattr(import_module(f"stoker.{_HOMES[name]}"), name) if name in _HOMES else _reader(name)
        globals()[name] = value
        return value

    def _reader(name: str) -> object:
        if name.startswith("read_"):
            from stoker.formats.registry import format_named

            row = format_named(name.removeprefix("read_").replace("_", "-"))
            if row and row.reader:
                return row.load("reader")
        raise AttributeError(f"module 'stoker' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *_SUBMODULES, "__version__"})
