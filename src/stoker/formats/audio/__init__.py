"""Decoding audio that lies in byte ranges of files."""

from stoker.formats.audio.column import CodedAudio, audio_column, coded_audio
from stoker.formats.audio.containers import AUDIO_EXTENSIONS
from stoker.formats.audio.headers import probe

__all__ = ["AUDIO_EXTENSIONS", "CodedAudio", "audio_column", "coded_audio", "probe"]
