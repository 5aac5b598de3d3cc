"""Lhotse's cut manifests, recordings with supervisions, and Shar."""

from stoker.corpora.lhotse.source import read_lhotse

__all__ = ["read_lhotse"]
