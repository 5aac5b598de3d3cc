"""Decoding audio that lies in byte ranges of files."""
