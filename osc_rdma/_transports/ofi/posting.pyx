"""Post operations on a libfabric endpoint, and take their completions. Nothing here blocks or needs the GIL.

One lock covers all of `ofi`'s state and every call of libfabric, and all else here needs it. Its holder takes no other.
"""

from libc.errno cimport EAGAIN, EHOSTUNREACH, EIO, ENOMEM
from libc.stdlib cimport atexit, calloc, free
from libc.string cimport memcmp, memset
from posix.uio cimport iovec

from osc_rdma._system cimport mutex
from osc_rdma._system.atomics cimport now, peek, poke
from osc_rdma._system.linux cimport fill_randomly, pthread_atfork
from osc_rdma._transports.ofi cimport abi

from osc_rdma._system import limits

cdef enum:
    ENTRIES = 16
    KEY_TRIES = 8
    EDGES = 8192  # bytes of a registration's first and last page
    LONGEST_STEP = 100_000_000  # nanoseconds of a refusal that count at one retry: this process may have been stopped

cdef i64 RECONNECT = 5_000_000_000  # nanoseconds: a peer that has answered is refused for long only if it has gone
# A card takes all pages of what it registers. More than this would end the process, and so must be mostly untouched.
cdef i64 MOST_PINNED = limits.tightest()[0] // 10 * 9
cdef uint64_t ANY_SOURCE = <uint64_t>-1

cdef mutex.Mutex ofi_lock
cdef bint is_over = False
cdef void (*after_use)() noexcept nogil


cdef bint lock() noexcept nogil:
    """False, with no lock taken, in a forked child and once the process is ending."""
    if is_over:
        return False
    mutex.lock(&ofi_lock)
    if is_over:
        mutex.unlock(&ofi_lock)
        return False
    return True


cdef void unlock() noexcept nogil:
    cdef bint is_use = pthread_self() != peek(&agent)
    if is_use:  # under the lock: an agent that waits for it may take this processor the moment that it is free
        poke(&used, now())
    mutex.unlock(&ofi_lock)
    if is_use:
        after_use()


cdef void end_in_child() noexcept nogil:
    global is_over
    is_over = True


cdef void end_at_exit() noexcept nogil:
    """The library's destructor comes next, and the agent must not be inside it then."""
    if lock():
        end_in_child()
        mutex.unlock(&ofi_lock)


cdef void watch_uses(void (*after)() noexcept nogil) noexcept nogil:
    """Once, when the first fabric is open, and before the lock is first taken."""
    global after_use
    after_use = after
    pthread_atfork(NULL, NULL, end_in_child)
    atexit(end_at_exit)


cdef void close_object(void *subject) noexcept nogil:
    if subject:
        (<abi.fid *>subject).ops.close(subject)


cdef bint has_room(const Fabric *fabric, i64 size) noexcept nogil:
    return fabric.is_software or size <= min(MOST_PINNED, fabric.room - EDGES)


cdef int register(Fabric *fabric, i64 address, i64 size, uint64_t access, Registered *made) noexcept nogil:
    """Return libfabric's status. Where the keys are ours they are random, since a key alone lets a stranger in."""
    cdef uint64_t key = 0
    cdef fid_mr *region = NULL
    cdef int status = 0
    if not has_room(fabric, size):
        return -ENOMEM
    for _ in range(KEY_TRIES):
        if not fabric.modes & abi.FI_MR_PROV_KEY and not fill_randomly(&key, sizeof(key)):
            return -EIO
        status = fabric.domain.mr.reg(fabric.domain, <void *>address, size, access, 0, key & fabric.key_mask,
                                      fabric.registration_flags, &region, NULL)
        if status != -abi.FI_ENOKEY:
            break
    if status:
        return status
    if fabric.modes & abi.FI_MR_ENDPOINT:
        status = region.fid.ops.bind(region, fabric.endpoint, 0) or region.fid.ops.control(region, abi.FI_ENABLE, NULL)
    if status:
        close_object(region)
        return status
    made[0] = Registered(region, region.mem_desc, region.key + 1, fabric, size + EDGES)
    fabric.room -= made.locked
    fabric.registrations += 1
    return 0


cdef void deregister(Registered *registered) noexcept nogil:
    if registered.region:
        close_object(registered.region)
        registered.region = NULL
        registered.fabric.room += registered.locked


cdef FabricPeer *peer_named(Fabric *fabric, const Name *name) noexcept nogil:
    """Null if there is no memory for it. A peer is kept for good."""
    cdef FabricPeer **bucket = &fabric.peers[<uint64_t>name.identity % BUCKETS]
    cdef FabricPeer *peer = bucket[0]
    while peer and memcmp(&peer.name, name, sizeof(Name)):
        peer = peer.next_in_bucket
    if peer:
        return peer
    peer = <FabricPeer *>calloc(1, sizeof(FabricPeer))
    if peer == NULL:
        return NULL
    peer.fabric, peer.name = fabric, name[0]
    if fabric.addresses.ops.insert(fabric.addresses, peer.name.address, 1, &peer.address, 0, NULL) != 1:
        free(peer)
        return NULL
    peer.next_in_bucket, bucket[0] = bucket[0], peer
    return peer


cdef Operation *new_operation(Fabric *fabric, i64 room) noexcept nogil:
    """One whose `local` is that many registered bytes, at most a segment; or null until another has finished."""
    cdef Operation *operation = fabric.spare[room > SMALL]
    if operation:
        fabric.spare[room > SMALL], operation.result = operation.next, NULL
        operation.local, operation.descriptor = operation.segment or &operation.data[0], fabric.pool.descriptor
    return operation


cdef void recycle(Fabric *fabric, Operation *operation) noexcept nogil:
    cdef Operation **spare = &fabric.spare[operation.segment != NULL]
    operation.next, spare[0] = spare[0], operation


cdef ssize_t post(Operation *operation) noexcept nogil:
    cdef FabricPeer *peer = operation.peer
    cdef fid_ep *endpoint = peer.fabric.endpoint
    cdef uint64_t flags = operation.flags | abi.FI_COMPLETION
    cdef iovec local
    cdef abi.fi_rma_iov remote = abi.fi_rma_iov(operation.remote, operation.size, operation.key)
    cdef abi.fi_msg message
    cdef abi.fi_msg_rma rma
    cdef ssize_t status
    local.iov_base, local.iov_len = operation.local, operation.size
    if operation.verb == RECEIVE:
        status = endpoint.msg.recv(endpoint, operation.local, SEGMENT, operation.descriptor, ANY_SOURCE, operation)
    elif operation.verb == SEND:
        message = abi.fi_msg(&local, &operation.descriptor, 1, peer.address, operation, 0)
        status = endpoint.msg.sendmsg(endpoint, &message, flags)
    else:
        rma = abi.fi_msg_rma(&local, &operation.descriptor, 1, peer.address, &remote, 1, operation, 0)
        status = (endpoint.rma.writemsg if operation.verb == WRITE else endpoint.rma.readmsg)(endpoint, &rma, flags)
    if status == 0:
        peer.posted += 1
        peer.refused_for = 0
        peer.fabric.counts[<int>operation.verb] += 1
    return status


cdef bint submit(Operation *operation) noexcept nogil:
    """Return whether the provider has taken it now. If not, `pump` tries again. Either way, `pump` finishes it."""
    cdef FabricPeer *peer = operation.peer
    if peer.first == NULL and post(operation) == 0:
        return True
    operation.next = NULL
    if peer.first:
        peer.last.next = operation
    else:
        peer.first, peer.refused_at = operation, now()
    peer.last = operation
    if not peer.is_waiting:
        peer.is_waiting = True
        peer.next_waiting, peer.fabric.waiting = peer.fabric.waiting, peer
    return False


cdef bint is_out_of_reach(FabricPeer *peer) noexcept nogil:
    """Providers that connect by themselves only ever say "try again" of a peer that has gone."""
    cdef i64 time = now(), patience = peer.fabric.patience
    if not peer.posted and peer != &peer.fabric.self:
        peer.refused_for += min(time - peer.refused_at, <i64>LONGEST_STEP)
    peer.refused_at = time
    return peer.refused_for > (min(patience, RECONNECT) if peer.has_answered else patience)


cdef inline int as_errno(ssize_t error) noexcept nogil:
    return error if 0 < error < abi.FI_ERRNO_OFFSET else EIO


cdef bint retry(FabricPeer *peer) noexcept nogil:
    cdef Operation *operation
    cdef ssize_t status
    cdef bint moved = False
    while peer.first:
        operation = peer.first
        status = post(operation)
        if status == -EAGAIN:
            if not is_out_of_reach(peer):
                break
            status = -EHOSTUNREACH
        peer.first, moved = operation.next, True
        if status:
            operation.finish(operation, as_errno(-status))
            if operation.verb == RECEIVE:  # it has been submitted again
                break
    return moved


cdef inline void complete(Operation *operation, int error) noexcept nogil:
    operation.peer.posted -= 1
    operation.peer.has_answered |= not error
    operation.finish(operation, error)


cdef bint pump(Fabric *fabric) noexcept nogil:
    """Give the provider progress, and finish what is complete. Say whether there was anything."""
    cdef abi.fi_cq_msg_entry[ENTRIES] entries
    cdef abi.fi_cq_err_entry[2] failure  # later versions have a longer one
    cdef Operation *operation
    if fabric.endpoint == NULL:
        return False
    cdef ssize_t index, count = fabric.completions.ops.read(fabric.completions, entries, ENTRIES)
    for index in range(count):
        operation = <Operation *>entries[index].op_context
        if operation.verb == RECEIVE:
            operation.size = entries[index].len
        complete(operation, 0)
    cdef bint moved = count > 0
    if count == -abi.FI_EAVAIL:
        memset(failure, 0, sizeof(failure))
        moved = fabric.completions.ops.readerr(fabric.completions, failure, 0) > 0
        if moved and failure[0].op_context:
            complete(<Operation *>failure[0].op_context, as_errno(abs(failure[0].err)))

    cdef FabricPeer *rest = fabric.waiting
    fabric.waiting = NULL
    while rest:
        peer, rest = rest, rest.next_waiting
        moved |= retry(peer)
        peer.is_waiting = peer.first != NULL
        if peer.is_waiting:
            peer.next_waiting, fabric.waiting = fabric.waiting, peer
    return moved
