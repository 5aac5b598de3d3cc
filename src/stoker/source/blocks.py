"""The old names of `portions`, until their callers have moved."""

from stoker.source.portions import Portion, portions_of, sizes_of

Block, blocks_in, weights_of = Portion, portions_of, sizes_of
