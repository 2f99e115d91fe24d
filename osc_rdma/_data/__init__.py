"""Arrays, stores, shared objects and tasks. Those that are spread reach their owners by an `Access`."""
