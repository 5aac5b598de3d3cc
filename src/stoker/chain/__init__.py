"""Kaldi's chain objective, lattice-free MMI, for the batches of `read_egs`."""

from stoker.core.extras import needs_extra

with needs_extra("torch"):
    from stoker.chain.denominator import Denominator
    from stoker.chain.objectives import loss, objective

__all__ = ["Denominator", "loss", "objective"]
