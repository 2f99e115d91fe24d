from osc_rdma._core.domain cimport Domain
from osc_rdma._core.protocols.deferred cimport defer_transfer, may_defer
from osc_rdma._core.target cimport Peer, Target
from osc_rdma._transports.transfer cimport Transfer


cdef int submit_waiting(Target *target, Transfer *transfer) except -1 nogil
cdef int check_range(Peer peer, const Transfer *transfer) except -1
cdef int start_now(Peer peer, Transfer *transfer) except -1


cdef inline int start_unobserved(Peer peer, Transfer *transfer) except -1:
    if (<Domain>peer.domain).defers and may_defer(peer, transfer):
        if peer.regions is None:
            check_range(peer, transfer)
        return defer_transfer(peer, transfer, start_now)
    return start_now(peer, transfer)


cdef inline int start_transfer(Peer peer, Transfer *transfer) except -1:
    """For a caller with the GIL: submit a transfer, unless a queue in Python takes it first."""
    if transfer.target.bytes == 0:
        return 0
    return start_unobserved(peer, transfer) if peer.observer is None else peer.observer.start(transfer)
