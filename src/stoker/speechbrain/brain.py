"""Readers under SpeechBrain's `Brain`. `reader.dataloader()` imports this module if SpeechBrain is in use.

`Brain` puts whatever is no `DataLoader` into one, and has no plug-in system. So this wraps its
`make_dataloader`, which is also where it hands its own loaders to the checkpointer.
"""

import functools
import json
from pathlib import Path
from typing import Any

from speechbrain.core import Brain
from speechbrain.utils import checkpoints
from speechbrain.utils.distributed import main_process_only

from stoker.reader.reader import Loader, Reader, reader_of, state_within_epoch


def _save(loader: Reader | Loader, path: Path) -> None:
    Path(path).write_text(json.dumps(state_within_epoch(reader_of(loader))))


def _load(loader: Reader | Loader, path: Path, end_of_epoch: bool) -> None:
    loader.load_state_dict(state := json.loads(Path(path).read_text()))
    if end_of_epoch and state["steps"]:  # The epoch was cut short.
        loader.set_epoch(state["epoch"] + 1)


@functools.wraps(Brain.make_dataloader)
def _make_dataloader(
    brain: Any, dataset: Any, stage: Any, ckpt_prefix: str | None = "dataloader-", **options: Any
) -> Any:
    if not isinstance(dataset, Reader | Loader):
        return _original(brain, dataset, stage, ckpt_prefix, **options)
    if brain.checkpointer is not None and ckpt_prefix is not None:
        brain.checkpointer.add_recoverable(ckpt_prefix + stage.name, dataset)
    return dataset


_original, Brain.make_dataloader = Brain.make_dataloader, _make_dataloader
for _kind in Reader, Loader:
    checkpoints.DEFAULT_SAVE_HOOKS[_kind] = main_process_only(_save)
    checkpoints.DEFAULT_LOAD_HOOKS[_kind] = _load
