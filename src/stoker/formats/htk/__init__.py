"""HTK's feature files, the SCP lists that name them, and MLF label files."""

from stoker.formats.htk.features import is_htk, read_htk
from stoker.formats.htk.labels import read_mlf

__all__ = ["is_htk", "read_htk", "read_mlf"]
