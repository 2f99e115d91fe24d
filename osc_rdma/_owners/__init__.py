"""Data that is spread over its owners, as arrays and stores reach it: from a rank, or from a worker process."""
