from cpython.ref cimport PyObject

from osc_rdma._datatypes.layout cimport Cursor
from osc_rdma._system.atomics cimport i64
from osc_rdma._system.wait cimport Progress
from osc_rdma._transports.messages.format cimport Request, Slot
from osc_rdma._transports.messages.port cimport Port, SlotClaim
from osc_rdma._transports.messages.stream cimport Stream, Wire
from osc_rdma._transports.transfer cimport Counting, Keeper

cdef enum:
    CREDITS = 1024  # the most requests that may be unacknowledged
    # In place of the key of a refused chunk. That of a refused request with a completion is OFFERS less its number.
    OFFERS = -1


cdef struct Expected:
    # A request that still needs a local buffer: to send from, or for its reply.
    i64 number
    i64 size  # of the reply's data
    bint streamed
    Cursor result
    void *owner      # what is held for the buffer, or null
    Counting let_go  # null if that is a Python object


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
    i64 data_key, newest_data, other_data  # the newest transfer, and the newest with another key than that one
    i64 sinking  # the number of the reply that is streaming in
    i64 waiters, seen_by_agent
    bint must_wake
    Port *port
    Slot *slot
    int pipe
    LinkState *next


cdef struct Ticker:
    # How links ask the agent to send what nobody flushes.
    i64 ticking, busy
    int pipe


cdef class Link:
    cdef LinkState *state
    cdef SlotClaim slot_claim  # None over a socket or a wire
    cdef i64 offers
    cdef bint offering
    cdef object can_pull  # whether the target can read this process's memory; None until it is asked
    cdef Request *claim(self, i64 size, Progress progress, int rank) except NULL
    cdef i64 commit(self, Request *request, i64 size) noexcept
    cdef int request_acknowledgement(self, i64 number, Progress progress, int rank) except -1
    cdef int wait_for(self, i64 number, Progress progress, int rank) except -1
    cdef bint has_served(self, i64 number, int rank) except -1
    cdef bint take_followed(self, i64 first, i64 last, Request *request) noexcept
    cdef bint has_rejection(self, i64 key) noexcept
    cdef bint take_rejection(self, i64 key, Request *request) noexcept


# These need the GIL only where they are told that their caller has it, or are given a Python object.
cdef Request *try_claim(LinkState *link, i64 size, bint has_gil) noexcept nogil
cdef Expected *expect(LinkState *link, PyObject *owner, const Keeper *keeper, i64 size) noexcept nogil
cdef void commit_small(LinkState *link, Request *request) noexcept nogil
cdef void send_now(LinkState *link) noexcept nogil
cdef bint try_ask(LinkState *link, i64 number, bint has_gil) noexcept nogil
cdef bint try_wait_for(LinkState *link, i64 number, bint oversubscribed) noexcept nogil

cdef int thread_mark() noexcept nogil
cdef Link link_over_wire(Wire *wire)
cdef Ticker *ticker_state() noexcept nogil
cdef bint tick() noexcept nogil
