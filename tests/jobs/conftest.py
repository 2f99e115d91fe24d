"""Tests that start MPI jobs of their own.

Each folder is one subject. It has the tests, `test_job_*.py`, and beside them the programs that they start.
The programs that several subjects start are in `common`.
"""
