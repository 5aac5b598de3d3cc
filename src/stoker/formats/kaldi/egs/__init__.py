"""The byte layout of Kaldi's egs.

An eg is held as a pair: an outline, which all egs of one shape share, and its payloads as bytes.
`outline`, `parse` and `writer` move egs with the standard library alone.
`matrices`, `graphs` and `text` look inside the payloads, and load NumPy.
"""
