"""Arrays and task counters that are spread over the ranks of a communicator."""
