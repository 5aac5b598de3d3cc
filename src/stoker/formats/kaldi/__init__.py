"""Kaldi tables and egs. This file imports nothing, so commands that only move bytes start fast."""
