from osc_rdma._system.atomics cimport i64

cdef extern from * nogil:
    """
    #include <stdint.h>
    extern int64_t osc_ring_batches, osc_failed_swaps;
    """
    i64 ring_batches "osc_ring_batches"
    i64 failed_swaps "osc_failed_swaps"
