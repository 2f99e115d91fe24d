from osc_rdma._datatypes.layout cimport Cursor
from osc_rdma._system.atomics cimport i64
from osc_rdma._system.wait cimport Waiter
from osc_rdma._transports.keeper cimport Kept
from osc_rdma._transports.messages.format cimport Request, Slot
from osc_rdma._transports.messages.port cimport Port, SlotClaim
from osc_rdma._transports.messages.stream cimport Stream, Wire
from osc_rdma._transports.transfer cimport Grant, Status

cdef enum:
    CREDITS = 1024  # the most requests that may be unacknowledged


cdef struct Expected:
    # A request that still needs a local buffer, to send from or for its reply; or whose refusal is awaited.
    i64 number
    i64 size   # of the reply's data
    i64 first  # unless 0, a refusal is filed under this number of its transfer's, negated, in place of its key
    bint streamed
    bint may_be_short  # the reply of a handler. Whoever expects data sets this
    Cursor result
    Kept kept


cdef struct LinkState:
    i64 lock  # between the program's threads and the agent
    Stream stream
    i64 sent, asked, acknowledged  # numbers of requests: the newest, the newest that wants a reply, and that has one
    Request *last  # the newest request, until it leaves
    bint more_follows  # the claimed request is not the last of its transfer
    i64 asked_for  # bytes of the replies that the batch will bring
    Expected *expected  # a circle of CREDITS
    i64 added, answered, released  # counts of its entries; one is released when its buffer is let go
    Request *rejections
    i64 rejection_count
    Grant *grants  # that are awaited
    i64 data_key, newest_data, other_data  # the newest transfer, and the newest with another key than that one
    i64 sinking  # the number of the reply that is streaming in
    i64 waiters, seen_by_agent
    i64 offering  # a lock on the slot's `unclaimed`
    bint must_wake
    i64 silent_since  # when a poll first found no answer, or 0
    Port *port
    Slot *slot
    int index, pipe
    LinkState *next


cdef struct Ticker:
    # How links ask the agent to send what nobody flushes.
    i64 ticking, busy
    int pipe


cdef Ticker ticker


cdef class Link:
    cdef LinkState *state
    cdef SlotClaim slot_claim  # None over a socket or a wire


# These need the GIL only where they are told that their caller has it.
cdef void lock_for_request(LinkState *link, bint has_gil) noexcept nogil
cdef Request *claim(LinkState *link, i64 size) noexcept nogil
cdef Expected *expect(LinkState *link, Kept kept, i64 size, i64 first) noexcept nogil
cdef i64 commit(LinkState *link, Request *request, bint has_gil) noexcept nogil
cdef void send_now(LinkState *link) noexcept nogil
cdef void keep_until(LinkState *link, i64 number, Kept kept, bint has_gil) noexcept nogil
cdef Status poll(LinkState *link, i64 number, i64 room, bint has_gil, Waiter *waiter, bint is_urgent) noexcept nogil
cdef Status poll_for_grant(LinkState *link, const Grant *grant, Waiter *waiter, bint is_urgent) noexcept nogil
cdef void remove_grant(LinkState *link, const Grant *grant) noexcept nogil
cdef bint pop_rejection(LinkState *link, i64 key, Request *request) noexcept nogil

cdef int thread_mark() noexcept nogil
cdef Link link_over_wire(Wire *wire)
cdef bint tick() noexcept nogil
