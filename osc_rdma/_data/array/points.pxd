from osc_rdma._data.access cimport Access
from osc_rdma._data.array.selection cimport Selection
from osc_rdma._system.atomics cimport i64
from osc_rdma._transports.transfer cimport Transfer

cdef enum:
    CHUNK = 16384        # blocks
    LEAST_A_PEER = 1024  # in a chunk, on average
    LARGEST_CHUNK = 262144
    BYTES_A_BLOCK = 40   # in a batch


cdef int start_points(Access access, Selection selection, const Transfer *whole) except -1


cdef inline i64 chunk_for(int ranks) noexcept:
    """The blocks that are sorted at a time."""
    return min(max(<i64>CHUNK, <i64>LEAST_A_PEER * ranks), <i64>LARGEST_CHUNK)
