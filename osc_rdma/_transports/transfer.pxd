# One checked put, get or accumulate, and how far it has got. Using it loads no module, so processes without MPI can.

from cpython.ref cimport PyObject

from osc_rdma._datatypes.layout cimport (
    Cursor, Fragment, Operator, Run, Span, advance_compactly, contiguous, listed_fragment, rewind,
)
from osc_rdma._memory.control cimport Control
from osc_rdma._memory.region_table cimport Anchor, enter, leave
from osc_rdma._system.atomics cimport i64

cdef enum Kind:
    PUT
    GET
    ACCUMULATE
    APPLY  # a handler, on records whose keys are the offsets that `target` lists: see handlers.pyx

cdef enum Status:
    DONE
    QUEUED  # a flush must follow
    # Again, once the reason is removed. What has been submitted so far stays so.
    NOT_CONNECTED
    REGION_UNKNOWN
    NO_CREDIT  # or no room, or no answer yet: the transfer's `awaited` has not been reached
    LOCK_BUSY
    NEEDS_PYTHON
    # Errors. For the last two, the endpoint has the number.
    OUT_OF_RANGE
    UNREACHABLE
    LOST
    FAILED

cdef enum MemoryKind:  # of a target. The spans of an origin say whether they are on a device
    ORDINARY
    MAPPED  # it has addresses here: its offsets plus a shift
    ON_DEVICE
    SPLIT   # no one region of a dynamic window holds it all

cdef enum:
    LENT = -1
    LANES = 3


cdef struct Remote:
    # Registered memory of a target. Offsets into it are added to `address`, or sent along with `key`.
    i64 address, key
    i64 rdma_key  # see `Registration`


ctypedef void (*Counting)(void *owner) noexcept nogil


cdef struct Keeper:
    # Counts the references to the owners of buffers, without the GIL: see keeper.pyx.
    Counting hold, let_go


cdef struct Grant:
    # The answer that a request for a lock awaits.
    i64 number   # of the request, once it has been made
    i64 outcome  # 0 until the answer has come
    Grant *next


cdef struct Mark:
    # A point that an endpoint will reach. Each of its lanes finishes in order.
    i64[LANES] numbers
    int lane     # of the transfer that it is for
    i64 room     # bytes that must be free there too
    bint local   # only the buffers must be done with, though the target may not have the data yet


cdef struct Aim:
    # Where a transfer's target lies.
    bint is_known
    bint is_entered   # its region is being held by round trips
    MemoryKind memory
    Remote remote
    i64 shift
    Control *control  # the target's control block, if that is mapped
    Anchor *anchor    # likewise, that of its regions
    i64 detaches      # the target's count, from before the region was found
    i64 region_end    # of the region that holds the first byte, or 0


cdef struct Advance:
    # How far a transfer has got. All zeros: not begun.
    i64 done          # bytes that have been submitted
    bint is_submitted
    int way           # the endpoint's own
    i64 first, last   # numbers of requests: its first, and the last that its completion waits for


cdef struct Cursors:
    Cursor target, source, result  # only of spans that have a shape


cdef struct Transfer:
    Kind kind
    Operator operator
    int handler           # of an APPLY
    Span source           # no bytes for a get, or with OP_NO_OP
    Span result           # no bytes for a put, or for an accumulate that fetches nothing
    Span target           # displacements in bytes
    const char *compare   # packed, for OP_SWAP_IF_EQUAL, whose target is one element or has listed offsets
    const Span *device_compare  # in its place, where that one element lies on a device
    const Keeper *keeper  # of the spans' owners. Null: they are Python objects, and the caller has the GIL
    PyObject *completion  # the `Completion` that follows this very transfer, or null
    i64 notify            # if not zero, the offset in `counters` of a word to increment afterwards
    Remote counters
    bint is_uncounted     # in `stats`, since it is not the program's
    bint is_staged        # it is a chunk of a staged transfer, whose turn has come
    bint is_locked        # its caller holds the accumulate lock of device memory

    # From here on: how far it has got. `--check` copies only what stands above, and takes zeros for these.
    Aim aim
    int protocol  # that the route has chosen
    i64 in_a_row  # about how many transfers its origin makes, to any targets, between two flushes
    Advance advance
    Mark awaited
    Cursors cursors


cdef inline void restart(Transfer *transfer) noexcept nogil:
    """For a changed copy of a transfer."""
    transfer.advance = Advance(0, False, 0, 0, 0)


cdef inline void begin_transfer(Transfer *transfer, Kind kind, PyObject *owner) noexcept nogil:
    """All but the target, and no bytes."""
    transfer.kind, transfer.handler, transfer.notify, transfer.in_a_row = kind, 0, 0, 0
    transfer.compare, transfer.keeper, transfer.completion = NULL, NULL, NULL
    transfer.device_compare = NULL
    transfer.is_uncounted = transfer.is_staged = transfer.is_locked = transfer.aim.is_known = False
    contiguous(&transfer.source, 0, 0, owner)
    contiguous(&transfer.result, 0, 0, owner)
    restart(transfer)


cdef inline Span *local_span(Transfer *transfer) noexcept nogil:
    """Of a put or a get."""
    return &transfer.source if transfer.kind == PUT else &transfer.result


cdef inline void describe_bytes(Transfer *transfer, Kind kind, i64 offset, i64 address, i64 size,
                                PyObject *owner) noexcept nogil:
    """A put or a get of contiguous bytes, which lie at `address` here."""
    begin_transfer(transfer, kind, owner)
    contiguous(local_span(transfer), address, size, owner)
    contiguous(&transfer.target, offset, size, NULL)


cdef inline void aim_at(Transfer *transfer, MemoryKind memory, Remote remote, i64 shift,
                        Control *control) noexcept nogil:
    transfer.aim = Aim(True, False, memory, remote, shift, control, NULL, 0, 0)


cdef inline bint holds_gil(const Transfer *transfer) noexcept nogil:
    return transfer.keeper == NULL


cdef inline bint is_contiguous(const Transfer *transfer) noexcept nogil:
    return not (transfer.target.shape or transfer.source.shape or transfer.result.shape)


cdef inline bint has_device_operand(const Transfer *transfer) noexcept nogil:
    return transfer.source.device != 0 or transfer.result.device != 0 or transfer.device_compare != NULL


cdef inline bint enter_region(Transfer *transfer) noexcept nogil:
    """Before the origin touches the target's memory itself. False if the transfer must be aimed anew."""
    transfer.aim.is_known = transfer.aim.anchor == NULL or enter(transfer.aim.anchor, transfer.aim.detaches)
    return transfer.aim.is_known


cdef inline void leave_region(const Transfer *transfer) noexcept nogil:
    if transfer.aim.anchor:
        leave(transfer.aim.anchor, transfer.aim.detaches)


cdef inline void next_fragment(Transfer *transfer, Cursor *after, i64 budget, Fragment *fragment, Run *runs,
                               bint for_message) noexcept nogil:
    """The target's next bytes. The transfer stays where it is, until `pass_fragment`."""
    cdef i64 done = transfer.advance.done
    if not done and not is_contiguous(transfer):
        rewind(&transfer.cursors.target, &transfer.target)
        rewind(&transfer.cursors.source, &transfer.source)
        rewind(&transfer.cursors.result, &transfer.result)
    if transfer.target.shape:
        after[0] = transfer.cursors.target
        advance_compactly(after, budget, fragment, runs, for_message)
    else:
        budget = min(budget, transfer.target.bytes - done)
        fragment[0] = listed_fragment(transfer.target.address + done, budget, NULL, 0)


cdef inline void pass_fragment(Transfer *transfer, const Cursor *after, const Fragment *fragment) noexcept nogil:
    transfer.advance.done += fragment.bytes
    if transfer.target.shape:
        transfer.cursors.target = after[0]
