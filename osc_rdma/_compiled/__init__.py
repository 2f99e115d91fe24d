"""Calls from compiled code, which need not hold the GIL: the table of osc_rdma.h, and what Numba calls."""
