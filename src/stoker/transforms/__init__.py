"""Built-in transforms, for `source.transform(stream=[...])`."""

from importlib import import_module

_HOMES = {
    "features": ("Cmvn", "Context", "Deltas", "SpecAugment", "Subsample"),
    "audio": ("Fbank", "Resample", "SpeedPerturb"),
    "images": ("Color", "Crop", "Flip", "Intensity", "Normalize", "Scale", "Transpose"),
}


def __getattr__(name: str) -> object:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"stoker.transforms.{module}"), name)
    raise AttributeError(name)
