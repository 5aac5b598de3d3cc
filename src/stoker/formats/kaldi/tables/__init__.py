"""Tables of matrices, vectors, alignments, posteriors, numbers and text."""

from stoker.formats.kaldi.tables.source import read_kaldi

__all__ = ["read_kaldi"]
