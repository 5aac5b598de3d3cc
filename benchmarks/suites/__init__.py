"""One module per area; see `benchmarks.harness`."""
