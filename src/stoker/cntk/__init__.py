"""`cntk.io` on stoker: `import stoker.cntk as io`. `from_config` reads the reader of a BrainScript config."""

from stoker.cntk import transforms
from stoker.cntk.config import from_config
from stoker.cntk.deserializers import (
    Base64ImageDeserializer,
    CBFDeserializer,
    CTFDeserializer,
    HTKFeatureDeserializer,
    HTKMLFDeserializer,
    ImageDeserializer,
    StreamDef,
    StreamDefs,
)
from stoker.cntk.from_data import MinibatchSourceFromData, UserMinibatchSource
from stoker.cntk.minibatch import MinibatchData, StreamInformation
from stoker.cntk.source import (
    DEFAULT_RANDOMIZATION_WINDOW_IN_CHUNKS,
    FULL_DATA_SWEEP,
    INFINITELY_REPEAT,
    MinibatchSource,
)
from stoker.cntk.user import UserDeserializer

__all__ = [
    "DEFAULT_RANDOMIZATION_WINDOW_IN_CHUNKS",
    "FULL_DATA_SWEEP",
    "INFINITELY_REPEAT",
    "Base64ImageDeserializer",
    "CBFDeserializer",
    "CTFDeserializer",
    "HTKFeatureDeserializer",
    "HTKMLFDeserializer",
    "ImageDeserializer",
    "MinibatchData",
    "MinibatchSource",
    "MinibatchSourceFromData",
    "StreamDef",
    "StreamDefs",
    "StreamInformation",
    "UserDeserializer",
    "UserMinibatchSource",
    "from_config",
    "transforms",
]
