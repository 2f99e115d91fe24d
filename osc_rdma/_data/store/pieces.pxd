from osc_rdma._data.access cimport Access
from osc_rdma._data.ownership cimport Tally
from osc_rdma._system.atomics cimport i64


cdef struct Piece:
    # Bytes of an owner's memory, and where they go.
    i64 offset, size
    char *to
    int owner
    i64 turn  # for `get_pieces`


cdef int get_pieces(Access access, Tally tally, Piece *pieces, i64 count, object held) except -1
