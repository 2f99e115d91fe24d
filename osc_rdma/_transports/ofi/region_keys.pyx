"""The keys of a dynamic window's regions, which a target lends to origins.

A region is registered when an origin first asks for its key, so attaching costs nothing more. The origin keeps the key
until the target recalls it, which `Detach` does before it lets go of the memory. So no write ever has a stale key:
that would break the connection, or land in pages that the program no longer has.
"""

from libc.stdint cimport uint32_t, uint64_t
from libc.stdlib cimport calloc, free

from osc_rdma._memory.region_table cimport DEVICE, SHAREABLE
from osc_rdma._system.wait cimport ANYONE, Progress, Waiter, begin, end, pause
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
    Holder *next


cdef struct Lease:
    i64 exposure
    Region region
    Fabric *fabric
    Registered registered
    bint is_recalled
    Holder *holders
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
        if lease.exposure == exposure and lease.fabric == fabric and not lease.is_recalled and (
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
    lease.exposure, lease.region, lease.fabric = exposure, region[0], fabric
    lease.next, bucket[0] = bucket[0], lease
    count += 1
    return lease


cdef bint add_holder(Lease *lease, const Channel *channel) noexcept nogil:
    cdef Holder *holder = lease.holders
    while holder and holder.token != channel.token:
        holder = holder.next
    if holder == NULL and (holder := <Holder *>calloc(1, sizeof(Holder))) != NULL:
        holder[0] = Holder(channel.number, channel.token, 0, lease.holders)
        lease.holders = holder
    return holder != NULL


cdef void lend(Wire *wire, i64 exposure, Region *region) noexcept nogil:
    """Give the region its key for RDMA, or 0. The caller keeps it from being detached meanwhile."""
    cdef Channel *channel = <Channel *>wire
    cdef Lease *lease
    region.key = 0
    if lock():
        lease = lease_of(channel.peer.fabric, exposure, region)
        if lease and add_holder(lease, channel):
            region.key = lease.registered.key
        unlock()


cdef void drop_holder(Holder **place) noexcept nogil:
    cdef Holder *holder = place[0]
    place[0] = holder.next
    free(holder)


cdef void drop(Lease **place) noexcept nogil:
    global count
    cdef Lease *lease = place[0]
    place[0] = lease.next
    while lease.holders:
        drop_holder(&lease.holders)
    deregister(&lease.registered)
    free(lease)
    count -= 1


cdef bint is_returned(Lease *lease) noexcept nogil:
    """Recall the lease, unless that has been done. An origin that has closed its channel or is lost holds nothing."""
    cdef Holder **place = &lease.holders
    cdef Channel *channel
    lease.is_recalled = True
    progress(lease.fabric)
    while place[0]:
        channel = channel_at(place[0].channel, place[0].token)
        if channel == NULL or channel.peer.error or channel.end >= 0:
            drop_holder(place)
        elif not place[0].awaited:
            place[0].awaited = recall(channel)
        elif channel.recalls_answered >= place[0].awaited:
            drop_holder(place)
        else:
            probe(channel)
            place = &place[0].next
    return lease.holders == NULL


cdef bint try_to_end(i64 exposure, i64 base) noexcept nogil:
    cdef Lease **place = bucket_of(exposure, base)
    cdef bint ended = True
    if not lock():
        return True
    while place[0]:
        if place[0].exposure != exposure or place[0].region.base != base:
            place = &place[0].next
        elif is_returned(place[0]):
            drop(place)
        else:
            ended, place = False, &place[0].next
    unlock()
    return ended


def take_back(Progress team not None, i64 exposure, i64 base):
    """Return once no origin can reach a region that has been unpublished and drained."""
    cdef Waiter waiter
    if bucket_of(exposure, base)[0] == NULL:  # the drain has ordered this after the region's last `lend`
        return
    begin(&waiter, NULL)
    try:
        while not try_to_end(exposure, base):
            pause(&waiter, team, ANYONE)
    finally:
        end(&waiter)


def drop_all(i64 exposure):
    """When a window is freed, and so no origin uses its keys any more."""
    cdef Lease **place
    cdef int index
    if not count or not lock():
        return
    for index in range(BUCKETS):
        place = &buckets[index]
        while place[0]:
            if place[0].exposure == exposure:
                drop(place)
            else:
                place = &place[0].next
    unlock()
