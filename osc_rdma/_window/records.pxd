from osc_rdma._system.atomics cimport i64

cpdef enum Home:  # where a rank's memory is; or else the rank whose heap holds it
    PRIVATE = -1
    DEVICE = -2
    OWN = -3

cdef enum:
    FIELDS = 11
    FAILED = -1


cdef struct Record:
    i64 terms  # a digest of the flavor and of the hints that must agree, or FAILED
    i64 size, unit, address, key
    i64 home, home_shift  # `address` plus that is the memory's address at its home
    i64 control, control_key
    i64 apart, alignment


cdef class Records:
    cdef Record first
    cdef (i64 *)[FIELDS] columns  # null where every rank has the first one's value
    cdef int ranks
    cdef readonly bint agreed     # no rank has failed, and all have the same terms
    cdef bint any_private, large

    cdef int store(self, int field, const i64 *values, i64 step) except -1
    cdef i64 value(self, int field, int rank) noexcept


cdef Records share(team, comm, const Record *own)
