"""Threads, prefetch, checkpoints, and the hand-over to PyTorch and JAX."""
