"""Parquet and Arrow files, as Hugging Face datasets writes them. Its modules import pyarrow."""
