from libc.stdint cimport uint64_t

from osc_rdma._datatypes.layout cimport Operator
from osc_rdma._memory.files cimport Mapping
from osc_rdma._memory.table_format cimport Bytes
from osc_rdma._system.atomics cimport i64
from osc_rdma._system.mutex cimport Mutex

cdef extern from "osc_rdma/_datatypes/kernels.h" nogil:
    """
    #define osc_combine(operation, target, source) osc_kernel_of(operation)->strided(target, 0, source, 0, 1)
    #define osc_scale(hash, count) ((int64_t)((unsigned __int128)(hash) * (uint64_t)(count) >> 64))
    """
    void combine "osc_combine"(Operator operator, char *target, const char *source)
    i64 scale "osc_scale"(uint64_t hash, i64 count)


cdef struct Header:
    Mutex lock
    i64 holder, lost  # a rank plus one, or 0: who is at work on the table; and who has died at that
    i64 size          # of the body: `capacity` bytes for the log, and then the index
    i64 capacity, first, end  # no entry lies before `first`
    i64 slots, used
    i64 count, live   # entries, and their bytes
    i64 word, mark    # the client's
    i64 largest       # body that the file has room for
    i64 spare         # bytes of the host's memory that it leaves to others


cdef class Table:
    cdef Header *header
    cdef Header own_header  # of a private table
    cdef Mapping header_page  # of a shared one
    cdef char *body         # only the lock's holder reads or changes these two
    cdef i64 mapped
    cdef int rank           # of this process

    cdef bint attempt(self, const Bytes *request, Bytes *answer) noexcept nogil
    cdef void execute(self, const Bytes *request, Bytes *answer) noexcept nogil


cdef bint is_well_formed(const Bytes *request) noexcept nogil
