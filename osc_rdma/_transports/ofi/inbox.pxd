# Put a channel's incoming bytes back in order. A peer that sends past the window, or any byte twice, is refused.

from libc.errno cimport ENOMEM, EPROTO
from libc.stdlib cimport free, malloc, realloc
from libc.string cimport memcpy, memmove

from osc_rdma._system.atomics cimport i64
from osc_rdma._transports.ofi.channels cimport Channel, Early

cdef enum:
    WINDOW = 524288  # bytes that a sender may be ahead of what the reader has taken
    MOST_EARLY = 1024


cdef inline bint make_room(Channel *channel, i64 end) noexcept nogil:
    """The inbox grows only as far as the reader falls behind, and starts afresh whenever that catches up."""
    cdef i64 skipped = channel.taken - channel.base
    cdef char *grown
    if channel.taken == channel.arrived and channel.early == NULL:
        channel.base = channel.taken
    elif end - channel.base > 2 * WINDOW:
        memmove(channel.inbox, channel.inbox + skipped, channel.room - skipped)
        channel.base = channel.taken
    if end - channel.base > channel.room:
        grown = <char *>realloc(channel.inbox, min(2 * (end - channel.base), 2 * <i64>WINDOW))
        if grown == NULL:
            return False
        channel.inbox, channel.room = grown, min(2 * (end - channel.base), 2 * <i64>WINDOW)
    return True


cdef inline int store(Channel *channel, i64 start, const char *data, i64 size) noexcept nogil:
    """Return an error number, or 0."""
    cdef Early **place = &channel.early
    cdef Early *early
    cdef int count = 0
    if not size or not channel.arrived <= start <= channel.taken + WINDOW - size:
        return EPROTO
    while place[0] and place[0].end <= start:
        place = &place[0].next
        count += 1
    if count > MOST_EARLY or (place[0] and place[0].start < start + size):
        return EPROTO
    if not make_room(channel, start + size):
        return ENOMEM
    memcpy(channel.inbox + (start - channel.base), data, size)
    if start > channel.arrived:
        early = <Early *>malloc(sizeof(Early))
        if early == NULL:
            return ENOMEM
        early[0] = Early(start, start + size, place[0])
        place[0] = early
        return 0
    channel.arrived += size
    while channel.early and channel.early.start == channel.arrived:
        early, channel.early = channel.early, channel.early.next
        channel.arrived = early.end
        free(early)
    return 0
