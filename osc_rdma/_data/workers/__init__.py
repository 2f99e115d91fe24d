"""Reads by worker processes, which make no MPI call: a thread of their parent rank serves them."""
