"""Other libraries' loaders and trainers: refusing to be wrapped where records would repeat or be lost."""

import importlib
import sys
import traceback

NO_DATA_LOADER = (
    "a Reader makes its own batches, and inside a DataLoader it would repeat records or their order, or lose "
    "some. Iterate over the reader itself, or over reader.dataloader(workers=N). For Hugging Face's Trainer use "
    "stoker.huggingface.Trainer, and for SpeechBrain's Brain import stoker.speechbrain.brain."
)

# These tell a dataset nothing of how they use it, so only the call stack shows them.
# tests/training fails if one is renamed.
PYTORCH_INDEXING = "torch.utils.data._utils.fetch"
ACCELERATE_SHARDING = "accelerate.data_loader"

_WITHOUT_ENTRY_POINTS = {"speechbrain": "stoker.speechbrain.brain"}


def called_from(module: str) -> bool:
    """Tell whether code of this module is waiting for this call."""
    return any(frame.f_globals.get("__name__") == module for frame, _ in traceback.walk_stack(None))


def in_loader_worker() -> bool:
    """Tell whether this process is a worker of a PyTorch `DataLoader`."""
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None


def load_trainer_modules() -> None:
    """Load our module for each trainer that is in use and has no plug-in system to load it by."""
    for trainer, module in _WITHOUT_ENTRY_POINTS.items():
        if trainer in sys.modules:
            importlib.import_module(module)
