"""Counts of the events that can't be seen from outside the process. Only benchmarks and tests read them."""

from osc_rdma._system.atomics cimport peek

cdef extern from *:
    """
    int64_t osc_ring_batches, osc_failed_swaps;
    """


def count_ring_batches():
    """Of requests, published in neighbours' rings. Threads that publish at the same moment may count as one."""
    return peek(&ring_batches)


def count_failed_swaps():
    """Compare-and-swaps that lost a race for a mapped stripe of an accumulate lock, or for a single element."""
    return peek(&failed_swaps)
