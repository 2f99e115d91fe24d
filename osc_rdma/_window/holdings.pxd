from osc_rdma._system.atomics cimport i64
from osc_rdma._team.collectives cimport Exchange
from osc_rdma._window.records cimport Records


cdef class Holdings:
    cdef readonly object team
    cdef readonly i64 number
    cdef readonly bint announced  # peers have been sent this rank's record
    cdef readonly int flavor
    cdef readonly object control
    cdef readonly Records records
    cdef readonly i64 unit, control_key, data_key
    cdef public i64 counter_key
    cdef public object memory
    cdef public tuple offered_file  # its descriptor and inode, while rank 0 makes a shared window
    cdef readonly set segments      # of neighbours' heaps, which this window keeps mapped
    cdef readonly dict views        # of peers' memory, by rank
    cdef public object hints, choice  # what was asked for, and what came of it
    cdef public object carrier, device_route
    cdef i64 control_address
    cdef Exchange freeing
    cdef object complaint

    cpdef exchange(self, comm, failure)
    cdef int conceal(self) except -1
    cpdef release(self)
