"""The numbers that the audio kernels and their callers share."""

import numpy as np

# The columns of a header. DETAIL is what the decoder needs besides: for PCM the byte at which it starts, for
# FLAC 256 times the largest block plus the bits of a sample, and for the libraries the last frame to seek to.
CODING, FRAMES, RATE, CHANNELS, DETAIL = range(5)
# Codings: from a manifest, so not known yet; PCM of each type; then one for each decoder.
UNREAD, UINT8, INT16, INT24, INT32, FLOAT32, FLOAT64, FLAC, SNDFILE, FFMPEG = range(10)
SAMPLE_BYTES = np.array([0, 1, 2, 3, 4, 4, 8, 0, 0, 0])
# What became of a header. FOREIGN ones are left to the libraries. A TRAILED WAV has bytes after its end.
PARSED, NEEDS_MORE, FOREIGN, CUT_SHORT, TRAILED = range(5)
# In place of a channel's number.
ALL_CHANNELS, MEAN_CHANNEL = -1, -2
# The columns of a bracket: two FLAC frames, each as its first byte and its first sample.
LOW_BYTE, LOW_SAMPLE, HIGH_BYTE, HIGH_SAMPLE = range(4)
