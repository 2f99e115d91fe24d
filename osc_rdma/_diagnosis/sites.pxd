from osc_rdma._system.atomics cimport i64


cdef class Site:
    cdef readonly i64 key  # names it to other ranks
    cdef i64 uses


cdef Site find_site(bint *polls)
cpdef Site current_site()
