"""Transforms of feature frames. Each handles a whole batch at once, in the batch's own memory if it can."""
