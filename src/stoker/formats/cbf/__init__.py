"""CNTK's binary format."""

from stoker.formats.cbf.source import read_cbf

__all__ = ["read_cbf"]
