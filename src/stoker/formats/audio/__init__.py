"""Audio in files, in parts of files and from commands, and the lists that name it."""

from stoker.formats.audio.column import audio_column
from stoker.formats.audio.headers import probe
from stoker.formats.audio.source import AUDIO_EXTENSIONS, read_audio

__all__ = ["AUDIO_EXTENSIONS", "audio_column", "probe", "read_audio"]
