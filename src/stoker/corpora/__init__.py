"""Layouts that combine formats and transforms."""
