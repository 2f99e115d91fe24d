# The messages that `fifo`, `tcp` and `ofi` carry. Each is padded to a multiple of 8 bytes, unless it is streamed.
# Requests on a link are numbered from 1 and served in order; a reply acknowledges all up to its number.

from libc.stdint cimport uint8_t, uint16_t

from osc_rdma._datatypes.layout cimport MAX_RUNS, Operator, Run
from osc_rdma._system.atomics cimport Bell, compare_swap, i64, load

cdef enum:  # kinds of request; the first four are those of `Kind`
    REQUEST_PUT, REQUEST_GET, REQUEST_ACCUMULATE
    REQUEST_APPLY    # `index` is the handler
    REQUEST_ADD      # `size` is the value
    REQUEST_SWAP     # `size` is the value, and the expected one follows
    REQUEST_NOTIFY   # add `size` if one of the last `blocks` requests of `thread` (0: any) was rejected, or else 1
    REQUEST_LOOK_UP
    REQUEST_LOCK     # `index` is the wish: see lock_proxy.pyx
    REQUEST_CANCEL   # the request for a lock whose number is `offset`
    REQUEST_NOTHING

cdef enum:  # flags
    ACKNOWLEDGE = 1
    FETCH = 2     # reply with the old contents
    INDEXED = 4   # the blocks are offsets, not runs
    STREAMED = 8  # contiguous data of any size, which a socket moves from and to its place
    PULLED = 16   # of a put or get on a host: a `Source` stands for the data, which lies in the origin's memory
    GOODBYE = 32  # the origin will close the connection after this request, and that is no failure
    LEND = 128    # of a look-up on a fabric: give the region's key for RDMA in place of its own
    RECALLED = 128  # of a transfer: its runs or offsets are left out, since the target remembers them

cdef enum:
    SOCKET_FRAGMENT = 262144
    PULLED_FRAGMENT = 262144
    ONE_OFFER = 65536
    PLACES = 128  # for lists of blocks, at the target of each link: see layout_cache.pxd
    NO_PLACE = -1
    THREAD_MARKS = 64
    INLINE_WORDS = 7  # also the mask of their count, in a ring's tail


cdef struct Request:
    # A transfer with `blocks` is followed by a `Pattern`, and that many runs or offsets.
    # Then come the data, and for a swap of elements the values to compare with.
    uint8_t kind, flags
    uint16_t blocks
    uint8_t op, type, index  # an accumulate's `Operator`, whose own padding would lengthen every request
    uint8_t thread           # of a notified transfer and its notification: see `link.thread_mark`. Otherwise 0
    i64 key, offset, size


cdef struct Pattern:
    i64 repeats, step  # of the blocks
    i64 place          # where the target is to remember them, or to recall them from


cdef struct Source:
    i64 pid, address
    i64 offer  # the request is served only if a chunk of this offer is still unclaimed


cdef struct Reply:
    # Followed by `size` bytes. REJECTED in place of a size: the request follows, and nothing was done.
    i64 number, size

cdef enum:
    REJECTED = -1
    GRANTED = -2    # these two answer a request for a lock, at any time, and acknowledge nothing
    WITHDRAWN = -3  # the window has been freed


cdef struct Ring:
    # One writer and one reader. Both counts only grow; the data follows.
    # A small batch also stands beside the tail, so that it moves one cache line between cores, and not two in turn.
    i64 tail  # plus the number of words in `inlined`, which are the last before the tail
    i64[INLINE_WORDS] inlined
    i64[8] padding0
    i64 head
    i64[15] padding1


cdef struct Slot:
    # Opens the shared memory of one link. The ring of requests follows, then the ring of replies. All zeros is valid.
    Bell bell
    i64 origin_cpu
    i64 is_watched  # the target polls this very ring, so its doorbell needs no ringing
    i64[12] padding0
    i64 unclaimed  # the number of the open offer, times ONE_OFFER, plus its chunks that nobody has taken
    i64[15] padding1


cdef inline i64 padded(i64 size) noexcept nogil:
    return (size + 7) & -8


cdef inline Operator operator_of(const Request *request) noexcept nogil:
    return Operator(request.op, request.type, 0 if request.kind == REQUEST_APPLY else request.index)


cdef inline i64 list_size(const Request *request) noexcept nogil:
    return request.blocks * (sizeof(i64) if request.flags & INDEXED else sizeof(Run))


cdef inline i64 described(const Request *request) noexcept nogil:
    """The bytes between a transfer's head and its data."""
    if not request.blocks:
        return 0
    return sizeof(Pattern) + (0 if request.flags & RECALLED else list_size(request))


cdef inline bint claim_chunk(Slot *slot, i64 offer) noexcept nogil:
    cdef i64 word = load(&slot.unclaimed)
    while word // ONE_OFFER == offer and word % ONE_OFFER:
        if compare_swap(&slot.unclaimed, word, word - 1) == word:
            return True
        word = load(&slot.unclaimed)
    return False


cdef inline i64 ring_fragment(i64 capacity) noexcept nogil:
    return capacity // 8


cdef inline i64 largest_record(i64 fragment) noexcept nogil:
    return sizeof(Request) + sizeof(Pattern) + MAX_RUNS * sizeof(Run) + fragment


cdef inline i64 ring_size(i64 capacity) noexcept nogil:
    # A record never wraps: the last of a lap runs on into slack after the ring.
    return (sizeof(Ring) + capacity + largest_record(ring_fragment(capacity)) + 127) & -128


cdef inline i64 slot_size(i64 capacity) noexcept nogil:
    return sizeof(Slot) + 2 * ring_size(capacity)


cdef inline Ring *requests_of(Slot *slot) noexcept nogil:
    return <Ring *>(slot + 1)


cdef inline Ring *replies_of(Slot *slot, i64 capacity) noexcept nogil:
    return <Ring *>(<char *>(slot + 1) + ring_size(capacity))
