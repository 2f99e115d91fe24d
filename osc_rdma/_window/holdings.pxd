from osc_rdma._system.atomics cimport i64
from osc_rdma._transports.collectives cimport Agreement
from osc_rdma._window.records cimport Records


cdef class Holdings:
    cdef readonly object team, number
    cdef readonly int flavor
    cdef readonly object control
    cdef readonly Records records
    cdef readonly i64 unit, control_key, data_key
    cdef public i64 counter_key
    cdef public object memory, block
    cdef public object hints, choice  # what was asked for, and what came of it
    cdef public object carrier, device_route
    cdef i64 control_address
    cdef Agreement freeing
    cdef object complaint

    cpdef allocate(self, i64 size)
    cpdef exchange(self, comm, failure, int home=*, i64 home_shift=*)
    cdef int conceal(self) except -1
    cpdef release(self)
