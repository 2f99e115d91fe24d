"""The keys of a dynamic window's regions, which a target lends to origins.

A region is registered when an origin first asks for its key, so attaching costs nothing more. The origin keeps the key
until the target recalls it, which `Detach` does before it lets go of the memory. So no write ever has a stale key:
that would break the connection, or land in pages that the program no longer has.
"""

from libc.stdint cimport uint32_t, uint64_t
from libc.stdlib cimport calloc, free, realloc

from osc_rdma._memory.region_table cimport DEVICE, SHAREABLE
from osc_rdma._system.wait cimport ANYONE, Progress, Waiter, begin, pause
from osc_rdma._transports.ofi cimport abi
from osc_rdma._transports.ofi.channels cimport Channel, channel_at, probe, progress, recall
from osc_rdma._transports.ofi.posting cimport Fabric, Registered, deregister, lock, register, unlock

cdef enum:
    BUCKETS = 4093
    MOST_LEASES = 32768  # further regions are reached by messages


cdef struct Holder:
    uint32_t channel
    uint64_t token
    i64 awaited  # once it is recalled: the count of answers that the channel must reach


cdef struct Lease:
    i64 exposure
    Region region
    Registered registered
    bint is_recalled
    Holder *holders
    int holder_count
    Lease *next


cdef (Lease *)[BUCKETS] buckets
cdef i64 count = 0


cdef inline Lease **bucket_of(i64 exposure, i64 base) noexcept nogil:
    return &buckets[<uint64_t>(exposure + base) % BUCKETS]


cdef Lease *lease_of(Fabric *fabric, i64 exposure, const Region *region) noexcept nogil:
    """Null if the region can't be registered."""
    global count
    cdef Lease **bucket = bucket_of(exposure, region.base)
    cdef Lease *lease = bucket[0]
    while lease:
        if lease.exposure == exposure and lease.registered.fabric == fabric and not lease.is_recalled and (
            lease.region.base == region.base and lease.region.size == region.size
            and lease.region.address == region.address
        ):
            return lease
        lease = lease.next
    if count >= MOST_LEASES or region.flags & DEVICE or not (region.flags & SHAREABLE or fabric.pins_private):
        return NULL
    lease = <Lease *>calloc(1, sizeof(Lease))
    if lease == NULL or register(fabric, region.address, region.size, abi.FI_REMOTE_READ | abi.FI_REMOTE_WRITE,
                                 &lease.registered):
        free(lease)
        return NULL
    lease.exposure, lease.region = exposure, region[0]
    lease.next, bucket[0] = bucket[0], lease
    count += 1
    return lease


cdef bint add_holder(Lease *lease, const Channel *channel) noexcept nogil:
    for index in range(lease.holder_count):
        if lease.holders[index].token == channel.token:
            return True
    cdef Holder *grown = <Holder *>realloc(lease.holders, (lease.holder_count + 1) * sizeof(Holder))
    if grown:
        grown[lease.holder_count] = Holder(channel.number, channel.token, 0)
        lease.holders, lease.holder_count = grown, lease.holder_count + 1
    return grown != NULL


cdef void lend(Wire *wire, i64 exposure, Region *region) noexcept nogil:
    """Give the region its key for RDMA, or 0. The caller keeps it from being detached meanwhile."""
    cdef Channel *channel = <Channel *>wire
    region.key = 0
    if lock():
        lease = lease_of(channel.peer.fabric, exposure, region)
        if lease and add_holder(lease, channel):
            region.key = lease.registered.key
        unlock()


cdef bint has_returned(Holder *holder) noexcept nogil:
    """Recall its keys, unless that has been done. An origin that has closed its channel or is lost holds nothing."""
    cdef Channel *channel = channel_at(holder.channel, holder.token)
    if channel == NULL or channel.peer.error or channel.end >= 0:
        return True
    holder.awaited = holder.awaited or recall(channel)
    if channel.recalls_answered >= holder.awaited:
        return True
    probe(channel)
    return False


cdef bint is_returned(Lease *lease) noexcept nogil:
    cdef bint by_all = True
    lease.is_recalled = True
    progress(lease.registered.fabric)
    for index in range(lease.holder_count):
        by_all &= has_returned(&lease.holders[index])
    return by_all


cdef bint end_leases(Lease **first, int bucket_count, i64 exposure, const i64 *base) noexcept nogil:
    """End a region's, once they are returned; or with no `base`, all at once. Say whether none is left."""
    global count
    cdef bint ended = True
    if not lock():
        return True
    for index in range(bucket_count):
        place = &first[index]
        while (lease := place[0]) != NULL:
            if lease.exposure != exposure or (base and lease.region.base != base[0]):
                place = &lease.next
            elif base and not is_returned(lease):
                ended, place = False, &lease.next
            else:
                place[0] = lease.next
                deregister(&lease.registered)
                free(lease.holders)
                free(lease)
                count -= 1
    unlock()
    return ended


def take_back(Progress team not None, i64 exposure, i64 base):
    """Return once no origin can reach a region that has been unpublished and drained."""
    cdef Waiter waiter
    if bucket_of(exposure, base)[0] == NULL:  # the drain has ordered this after the region's last `lend`
        return
    begin(&waiter, NULL)
    while not end_leases(bucket_of(exposure, base), 1, exposure, &base):
        pause(&waiter, team, ANYONE)


def drop_all(i64 exposure):
    """When a window is freed, and so no origin uses its keys any more."""
    if count:
        end_leases(buckets, BUCKETS, exposure, NULL)
