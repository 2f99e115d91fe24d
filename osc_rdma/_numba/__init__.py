"""Windows and arrays as arguments of Numba's functions. Numba loads this when it first asks one for its type."""

from osc_rdma._numba import parallel  # noqa: F401
