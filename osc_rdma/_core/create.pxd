from osc_rdma._core.peer_table cimport PeerTable
from osc_rdma._core.window_memory cimport WindowMemory
from osc_rdma._system.atomics cimport i64
from osc_rdma._team.shm_collectives cimport BarrierSlot


cdef class Creation:
    cdef readonly object comm, team
    cdef readonly i64 number
    cdef public object spec, failure   # one of them is None
    cdef public WindowMemory memory
    cdef readonly PeerTable peers
    cdef public object plan
    cdef public object registered      # the transport whose keys the records have, or None
    cdef public object devices         # the window's transport for device memory, if it has been opened
    cdef public object on_device       # the `Registration` of its memory there, once it has one
    cdef public tuple offered_file     # its descriptor and inode, while rank 0 makes a shared window
    cdef readonly BarrierSlot slot     # for barriers without MPI; after an exchange, None on all ranks or on none
    cdef bint announced                # peers have been sent this rank's record

    cpdef exchange(self)


cdef Creation create(comm, spec)
