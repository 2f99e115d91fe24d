from libc.stdint cimport uint32_t, uint64_t

from osc_rdma._system.atomics cimport i64
from osc_rdma._transports.messages.authentication cimport Block
from osc_rdma._transports.messages.stream cimport Wire
from osc_rdma._transports.ofi.posting cimport Fabric, Name, Operation, FabricPeer, Verb

cdef enum:
    MOST_TRANSFERS = 128  # unfinished writes and reads of one channel

cdef enum Outcome:  # of `begin_transfer`
    BEGUN
    INJECTED  # and the local buffer is done with
    NO_ROOM
    RECALLED  # nothing was begun, since the key is no longer good


cdef struct Early:
    # Bytes that have overtaken earlier ones.
    i64 start, end
    Early *next


cdef struct Channel:
    Wire wire  # first, so that its functions find the channel
    FabricPeer *peer
    uint32_t number, far_number  # in the table here, and in the peer's
    uint64_t token               # which each message must show
    Block[2] proofs              # the origin's and the target's
    bint is_target, is_open, is_closed
    unsigned owed                # a bit for each kind of message that is due
    bint is_owing, is_ready      # it is in those lists
    Channel *next_owing
    Channel *next_ready
    int operations, segments     # that it holds

    # Positions in the two streams of bytes:
    i64 sent, far_taken
    i64 arrived, taken, reported
    i64 end       # where the peer has closed its stream, or -1
    char *inbox
    i64 base, room  # the position of the inbox's first byte, and its size
    Early *early

    i64 begun, finished  # writes and reads
    char[MOST_TRANSFERS] is_done
    i64 recalls, recalls_answered
    i64 answer_at        # what `finished` must reach before the origin answers a recall

    i64 probed, silences, gaps, arrived_at_ping
    i64 suspect  # the identity that `ASK` asks about; at the target, that of its `ANSWER`
    i64 ended    # the last one that an `ANSWER` has named
    bint is_asking
    void *session


cdef struct Rdma:
    # One write or read.
    Verb verb
    char *local
    i64 size
    bint is_staged
    void *descriptor
    uint64_t remote, key
    i64 recalls  # of the channel when the key was asked for, or -1 if the key holds for good


cdef Block own_secret  # that origins must know
cdef Channel *owing    # those with messages that are due
cdef Channel *ready    # targets' channels with something for their session; written atomically

cdef void on_receive(Operation *operation, int error) noexcept nogil
cdef Channel *dial(Fabric *fabric, const Name *name, Block secret) noexcept nogil
cdef void close_channel(Channel *channel) noexcept nogil
cdef Channel *channel_at(uint32_t number, uint64_t token) noexcept nogil
cdef bint progress(Fabric *fabric) noexcept nogil
cdef void mark_ready(Channel *channel) noexcept nogil
cdef void fail(Channel *channel, int error) noexcept nogil
cdef void fail_all(const Fabric *fabric) noexcept nogil
cdef void probe(Channel *channel) noexcept nogil
cdef void ask(Channel *channel, i64 suspect) noexcept nogil
cdef i64 recall(Channel *channel) noexcept nogil
cdef Outcome begin_transfer(Channel *channel, const Rdma *rdma) noexcept nogil
