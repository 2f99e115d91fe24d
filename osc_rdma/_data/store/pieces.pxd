from osc_rdma._data.access cimport Access
from osc_rdma._system.atomics cimport i64


cdef struct Piece:
    # Bytes of an owner's memory, and where they go.
    i64 offset, size
    char *to
    int owner
    const char *mapped  # their address, where `get_pieces` has found one


cdef int get_pieces(Access access, int ranks, Piece *pieces, i64 count, object held) except -1
