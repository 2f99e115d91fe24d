from osc_rdma._system.atomics cimport i64


cdef class WindowMemory:
    cdef readonly object view       # what peers reach, unless the window is dynamic
    cdef readonly bint on_device
    cdef readonly object control    # the control block
    cdef readonly i64 control_address
    cdef readonly object parts      # of shared memory: the address here of each rank's
    cdef readonly dict registrations  # by role
    cdef public bint maps_peers     # false where a limit on address space leaves no room for the neighbours' memory
    cdef readonly set segments      # of neighbours' heaps, which this window keeps mapped
    cdef readonly dict views        # of neighbours' memory, by rank

    cpdef register(self, transport, bint dynamic)
    cpdef release(self)
    cpdef close(self, atomic_domain, devices)


cdef int drop_unpinned() except -1
