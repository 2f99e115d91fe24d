"""Reports of deadlocks and of other long waits."""
