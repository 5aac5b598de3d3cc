"""Files, remote stores, pipes, line lists, atomic output and the index cache."""
