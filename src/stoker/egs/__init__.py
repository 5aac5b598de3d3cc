"""Kaldi's egs: typed objects to read, change and write, and Kaldi's egs commands as functions.

Names load on first use, so that the commands that only move bytes never import NumPy.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stoker.egs.array_jobs import in_parts as in_parts
    from stoker.egs.combining import combine as combine
    from stoker.egs.copying import copy as copy
    from stoker.egs.examples import ChainOutput as ChainOutput
    from stoker.egs.examples import Compressed as Compressed
    from stoker.egs.examples import Example as Example
    from stoker.egs.examples import Graph as Graph
    from stoker.egs.examples import Io as Io
    from stoker.egs.examples import read as read
    from stoker.egs.examples import write as write
    from stoker.egs.external_shuffle import shuffle_all as shuffle_all
    from stoker.egs.making.getting import get as get
    from stoker.egs.making.normalizing import normalize as normalize
    from stoker.egs.merging import merge as merge
    from stoker.egs.runs import Summary as Summary
    from stoker.egs.shuffling import shuffle as shuffle
    from stoker.egs.shuffling import subset as subset

_HOMES = {
    "combine": "combining",
    "copy": "copying",
    "get": "making.getting",
    "in_parts": "array_jobs",
    "merge": "merging",
    "normalize": "making.normalizing",
    "shuffle": "shuffling",
    "shuffle_all": "external_shuffle",
    "subset": "shuffling",
    "Summary": "runs",
    **dict.fromkeys(("ChainOutput", "Compressed", "Example", "Graph", "Io", "read", "write"), "examples"),
}

if not TYPE_CHECKING:  # Type checkers would take any misspelt name for granted.
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted(_HOMES)
