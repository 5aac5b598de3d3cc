"""Tables of matrices, vectors, alignments, posteriors, numbers and text."""
