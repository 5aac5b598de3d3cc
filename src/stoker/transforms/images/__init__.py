"""Image transforms. Those that follow one another run as one step, which writes straight into the batch."""
