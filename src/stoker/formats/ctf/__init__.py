"""CNTK's text format."""

from stoker.formats.ctf.source import read_ctf

__all__ = ["read_ctf"]
