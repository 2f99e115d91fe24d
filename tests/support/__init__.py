"""Helpers that the tests share. Importing `launch`, `process` or `reporting` does not initialise MPI."""
