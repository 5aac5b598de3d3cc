"""Decoding each record once: for `source.cache()`, and for a shuffle window whose records are cut into pieces."""
