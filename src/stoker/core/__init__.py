"""What every layer shares: ids, indexes, fetching bytes, batches, errors and the kernel decorator."""
