from cpython.list cimport PyList_GET_ITEM

from osc_rdma._core.peer_table cimport PeerTable
from osc_rdma._core.target cimport Origin, Peer
from osc_rdma._core.window_memory cimport WindowMemory
from osc_rdma._system.atomics cimport i64
from osc_rdma._system.guard cimport Guard
from osc_rdma._system.wait cimport Progress, is_time_to_look, look_at_clock
from osc_rdma._team.shm_collectives cimport BarrierSlot


cdef class Domain:
    cdef readonly Progress team
    cdef readonly i64 number
    cdef readonly int rank, size
    cdef readonly object spec, plan
    cdef readonly WindowMemory memory
    cdef readonly PeerTable peers
    cdef readonly object pool       # of fragments, where the transport needs them
    cdef readonly Guard guard       # held to open and to close transports, and to use counters that those hold
    cdef readonly list held         # clients' objects that own memory which peers reach
    cdef public str closed          # why it can't be used; None while it can
    cdef readonly bint is_freed
    cdef readonly object opened_devices
    cdef readonly object fences     # its client's `Fences` and `Locks`, or None
    cdef object locks
    cdef public object observer     # None, or what makes `Peer.observer` by `for_peer`, and ends by `close`

    cdef list table                 # by rank: its `Peer`, or None
    cdef Origin origin
    cdef readonly list touched

    cdef bint has_own_atomics       # all atomics go through one transport, even to this rank
    cdef bint defers                # transfers that would wait for their target
    cdef i64 requests               # of its client that are unfinished, or whose failure a flush may have to raise
    cdef bint synchronising         # a thread is in `Fence`, `Start` or `Complete`

    cdef BarrierSlot slot           # or None
    cdef readonly object closing    # the barrier of `agree_to_close`, while that lasts
    cdef object complaint           # this rank's reason not to close

    cdef Peer add(self, int rank)
    cdef Peer checked(self, int rank)
    cpdef int require_open(self) except -1
    cdef int begin_synchronising(self) except -1
    cdef int flush_all(self, bint local, int steps) except -1
    cpdef int complete_all(self, bint local) except -1
    cpdef int agree_to_close(self, check) except -1
    cdef int refuse_to_close(self) except -1
    cpdef int close(self, str reason) except -1


cdef inline Peer peer_of(Domain domain, int rank):
    cdef Peer peer = <Peer>PyList_GET_ITEM(domain.table, rank)
    return peer if peer is not None else domain.add(rank)


cdef inline int keep_mpi_going(Domain domain) except -1:
    """A loop that polls mapped memory never enters the MPI beneath, which may need that to deliver."""
    return look_at_clock(domain.team, domain.has_own_atomics) if is_time_to_look(domain.team) else 0
