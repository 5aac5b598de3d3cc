"""Turn speech, sequence and image corpora into training batches."""
