"""Converting and checking corpora, as tasks that any `concurrent.futures.Executor` can run."""
