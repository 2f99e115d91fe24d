from osc_rdma._system.atomics cimport i64

cpdef enum Home:  # where a rank's memory is
    HEAP
    PRIVATE
    DEVICE

cdef enum:
    FIELDS = 14
    FAILED = -1


cdef struct Record:
    i64 spec  # a digest of the flavor and of the hints that must agree, or FAILED
    i64 lacks_comm  # the team has no private communicator at this rank
    i64 size, unit, address, key, rdma_key, home
    i64 control, control_key
    i64 apart, alignment
    i64 descriptor, inode  # of the file that rank 0 offers for a shared window


cdef class PeerTable:
    cdef Record first
    cdef int[FIELDS] fields  # the `width` in which the ranks differ
    cdef bytes rows          # with those alone, one for each rank
    cdef int width, ranks
    cdef readonly bint agreed     # no rank has failed, and all have the same spec
    cdef readonly bint any_private, any_device, large, lacks_comm

    cdef Record record_of(self, int rank) noexcept
