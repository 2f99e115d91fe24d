from osc_rdma._memory.files cimport Mapping
from osc_rdma._memory.table_format cimport Bytes
from osc_rdma._system.atomics cimport i64
from osc_rdma._system.mutex cimport Mutex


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
