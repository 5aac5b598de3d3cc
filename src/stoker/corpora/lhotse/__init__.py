"""Lhotse's cut manifests, recordings with supervisions, and Shar."""

from stoker.corpora.lhotse.source import is_lhotse_file, read_lhotse

__all__ = ["is_lhotse_file", "read_lhotse"]
