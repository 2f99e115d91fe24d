from libc.stdint cimport uint64_t

from osc_rdma._system.atomics cimport i64
from osc_rdma._transports.ofi.abi cimport fi_context2, fid_av, fid_cq, fid_domain, fid_ep, fid_fabric, fid_mr

cdef enum:
    LONGEST_NAME = 128
    SMALL = 1088     # bytes that an operation holds itself: a KiB and the heads of a message
    SEGMENT = 65536  # bytes of a staging buffer, and of the largest message
    OPERATIONS = 384
    RECEIVES = 16
    SEGMENTS = 48    # with those of the receives
    BUCKETS = 1024

cdef enum Verb:
    SEND
    RECEIVE
    WRITE
    READ


cdef struct Name:
    # A process's endpoint. A later process may get the same address, but not the same identity.
    i64 identity
    char[LONGEST_NAME] address


cdef struct Registered:
    fid_mr *region
    void *descriptor  # for local use
    i64 key           # the provider's plus one, so that zero is none
    Fabric *fabric
    i64 locked        # bytes of its `room`


cdef struct Operation:
    fi_context2 context  # the provider's; first, so that a completion names the operation
    Operation *next
    FabricPeer *peer
    void (*finish)(Operation *operation, int error) noexcept nogil
    Verb verb
    uint64_t flags
    char *local
    void *descriptor
    i64 size
    uint64_t remote, key
    char *segment  # unless null, a staging buffer that goes with it
    # Its owner's:
    void *channel
    char *result
    i64 number
    char[SMALL] data


cdef struct FabricPeer:
    Fabric *fabric
    Name name
    uint64_t address
    int error          # the first; it is final
    bint has_answered  # an operation has completed
    i64 posted         # operations that the provider holds
    Operation *first   # of those that it has had no room for
    Operation *last
    i64 refused_for, refused_at  # nanoseconds
    bint is_waiting    # it is in the fabric's list
    FabricPeer *next_waiting
    FabricPeer *next_in_bucket


cdef struct Fabric:
    fid_fabric *fabric
    fid_domain *domain
    fid_av *addresses
    fid_cq *completions
    fid_ep *endpoint  # null once the fabric is closed
    int fd  # readable when there may be completions, or -1
    Name name
    # What the provider demands and allows:
    int modes        # of registration
    uint64_t key_mask, registration_flags
    i64 inject_size, largest
    bint delivers    # see `Offer`
    bint registers_origin  # an origin's buffer is registered, or else copied through the pool
    bint backs_off   # it sends again after a time, which `fd` does not tell of
    bint is_software  # the target's processor does the work of a card
    bint pins_private  # memory that is not shareable may be registered: a fork leaves its pages with the parent
    i64 patience     # nanoseconds for which a peer may be out of reach

    i64 room  # bytes that may still be locked
    Registered pool
    (Operation *)[2] spare  # lists: of those without a segment, and of those with one
    FabricPeer self       # holds the receives
    FabricPeer *waiting   # peers with operations that are not posted yet
    (FabricPeer *)[BUCKETS] peers
    i64[4] counts         # of posted operations, by verb
    i64 staged, registrations


cdef extern from "<pthread.h>" nogil:
    i64 pthread_self()

cdef i64 agent  # its thread
cdef i64 used   # when any other thread last had the lock

cdef bint lock() noexcept nogil
cdef void unlock() noexcept nogil
cdef void watch_uses(void (*after)() noexcept nogil) noexcept nogil
cdef void close_object(void *subject) noexcept nogil
cdef bint has_room(const Fabric *fabric, i64 size) noexcept nogil
cdef int register(Fabric *fabric, i64 address, i64 size, uint64_t access, Registered *made) noexcept nogil
cdef void deregister(Registered *registered) noexcept nogil
cdef FabricPeer *peer_named(Fabric *fabric, const Name *name) noexcept nogil
cdef Operation *new_operation(Fabric *fabric, i64 room) noexcept nogil
cdef void recycle(Fabric *fabric, Operation *operation) noexcept nogil
cdef bint submit(Operation *operation) noexcept nogil
cdef bint pump(Fabric *fabric) noexcept nogil
