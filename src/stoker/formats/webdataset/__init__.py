"""WebDataset shards: tars in which the adjacent members with one key are a record."""

from stoker.formats.webdataset.source import read_webdataset

__all__ = ["read_webdataset"]
