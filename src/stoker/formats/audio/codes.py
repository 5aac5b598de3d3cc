"""The numbers that the audio kernels and their callers share."""

import numpy as np

# The columns of a header. DATA is the byte at which PCM starts.
CODING, FRAMES, RATE, CHANNELS, DATA = range(5)
# Codings: from a manifest, so not known yet; PCM of each type; anything that libsndfile decodes.
UNREAD, UINT8, INT16, INT24, INT32, FLOAT32, FLOAT64, LIBRARY = range(8)
SAMPLE_BYTES = np.array([0, 1, 2, 3, 4, 4, 8, 0])
# What became of a header. FOREIGN ones are left to libsndfile.
PARSED, NEEDS_MORE, FOREIGN, CUT_SHORT = range(4)
# In place of a channel's number.
ALL_CHANNELS, MEAN_CHANNEL = -1, -2
