from osc_rdma._protocol.accumulate cimport accumulate
from osc_rdma._protocol.peers cimport Peer, Peers, put_or_get
from osc_rdma._transports.endpoint cimport ACCUMULATE, Transfer


cdef int perform_dynamic(Peers peers, Peer peer, Transfer *transfer) except -1
cdef int dispatch_device(Peers peers, Peer peer, Transfer *transfer) except -1
cdef int out_of_range(Peer peer, const Transfer *transfer) except -1
cdef int notify(Peers peers, Peer peer, const Transfer *transfer) except -1


cdef inline int dispatch(Peers peers, Peer peer, Transfer *transfer) except -1:
    if transfer.on_device or transfer.source.device or transfer.result.device:
        return dispatch_device(peers, peer, transfer)
    return accumulate(peers, peer, transfer) if transfer.kind == ACCUMULATE else put_or_get(peers, peer, transfer)


cdef inline int perform(Peers peers, Peer peer, Transfer *transfer) except -1:
    """Check a transfer's range, and begin it. Its `target` holds displacements in bytes."""
    if transfer.target.bytes == 0:
        pass
    elif peer.regions is not None:
        perform_dynamic(peers, peer, transfer)
    elif transfer.target.low < 0 or transfer.target.high > peer.size:
        out_of_range(peer, transfer)
    else:
        transfer.area, transfer.mapped, transfer.shift = peer.area, peer.mapped, peer.shift
        transfer.on_device = peer.on_device
        dispatch(peers, peer, transfer)
    return notify(peers, peer, transfer) if transfer.notify else 0
