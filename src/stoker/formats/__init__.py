"""One module or package per file format: bytes to an index, bytes to arrays, arrays to bytes."""
