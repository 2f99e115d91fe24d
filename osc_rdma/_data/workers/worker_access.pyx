"""An access by a worker process, and its other end in the worker's parent. This module needs no MPI.

The worker copies what it has mapped. For the rest it sends *orders* to its parent's relay, which answers with the
bytes, packed. An order is an owner's rank, the number of its runs, and those runs.
"""

cimport cython
from cpython.bytearray cimport PyByteArray_FromStringAndSize
from cpython.ref cimport PyObject
from libc.string cimport memcpy

from osc_rdma._data.access cimport Access
from osc_rdma._datatypes.layout cimport (
    MAX_RUNS, Cursor, Fragment, Run, Shape, advance, bounds, copy_span, cover_fragment, pack, rewind, unpack,
)
from osc_rdma._system.atomics cimport fence, i64
from osc_rdma._transports.transfer cimport GET, Transfer, describe_bytes

cdef enum:
    LARGEST = 4194304  # bytes of one request, and of its answer

LARGEST_REQUEST = LARGEST


cdef struct Order:
    i64 owner, blocks


@cython.final
@cython.internal
cdef class Awaited:
    """Where the bytes of one order go."""

    cdef Cursor place
    cdef i64 size
    cdef object owner


@cython.final
cdef class WorkerAccess(Access):
    """`link` is a `Link` of client.py."""

    cdef object link
    cdef dict addresses
    cdef bytearray orders
    cdef list awaited
    cdef i64 ordered  # bytes

    def __init__(self, link):
        self.link, self.rank, self.addresses = link, link.rank, link.addresses
        self.orders, self.awaited = bytearray(), []

    cdef char *memory_of(self, int rank) except? NULL:
        address = self.addresses.get(rank)
        return <char *><size_t>(self.link.map(rank) if address is None else address)

    cdef int start(self, int rank, Transfer *transfer) except -1:
        assert transfer.kind == GET
        cdef char *memory = self.memory_of(rank)
        if memory:
            copy_span(&transfer.result, 0, &transfer.target, <i64>memory)
            return 0
        cdef Cursor target, result
        cdef Awaited awaited
        rewind(&target, &transfer.target)
        rewind(&result, &transfer.result)
        while target.left:
            if self.ordered == LARGEST or len(self.orders) > LARGEST // 2:
                self.exchange()
            awaited = Awaited.__new__(Awaited)
            awaited.place, awaited.owner = result, <object>transfer.result.owner
            awaited.size = self.add_order(rank, &target)
            self.awaited.append(awaited)
            pack(&result, NULL, awaited.size)
        return 0

    cdef i64 add_order(self, int rank, Cursor *target) except -1:
        """For the target's next bytes. Return how many those are."""
        cdef Run[MAX_RUNS] runs
        cdef Fragment fragment
        cdef i64 index
        runs[0] = Run(0, min(target.left, LARGEST - self.ordered), 1, 0)  # stands if the target is contiguous
        advance(target, runs[0].length, &fragment, runs, MAX_RUNS)
        cdef Order order = Order(rank, max(fragment.blocks, 1))
        for index in range(order.blocks):
            runs[index].offset += fragment.address
        self.orders += (<char *>&order)[:sizeof(Order)] + (<char *>runs)[:order.blocks * sizeof(Run)]
        self.ordered += fragment.bytes
        return fragment.bytes

    cdef int exchange(self) except -1:
        cdef Awaited awaited
        cdef bytearray answer = PyByteArray_FromStringAndSize(NULL, self.ordered)
        cdef const char *data = answer
        self.link.fetch(self.orders, answer)
        for awaited in self.awaited:
            unpack(&awaited.place, data, awaited.size)
            data += awaited.size
        self.orders, self.awaited, self.ordered = bytearray(), [], 0
        return 0

    cpdef int wait(self) except -1:
        if self.awaited:
            self.exchange()
        fence()  # the loads come before the look at the link, which the relay ends before any memory is freed
        self.link.require_open()
        return 0


def fill_orders(Access access not None, int ranks, bytearray orders not None, i64 size):
    """The `size` bytes that a worker's orders name. Nothing in them is trusted."""
    if not 0 <= size <= LARGEST:
        raise ValueError(f"an answer cannot have {size} bytes")
    cdef bytearray answer = PyByteArray_FromStringAndSize(NULL, size)
    cdef bytearray shapes = bytearray(len(orders) // (sizeof(Order) + sizeof(Run)) * sizeof(Shape))
    cdef Shape *shape = <Shape *><char *>shapes
    cdef i64 read = 0, done = 0, low, high
    cdef Order order
    cdef Fragment fragment
    cdef Transfer transfer
    held = answer, orders, shapes
    while read < len(orders):
        if not (
            read_order(<char *>orders + read, len(orders) - read, &order, &fragment)
            and bounds(&fragment, &low, &high)
            and 0 <= order.owner < ranks and fragment.bytes <= size - done
        ):
            raise ValueError("an order is malformed")
        describe_bytes(&transfer, GET, low, <i64><char *>answer + done, fragment.bytes, <PyObject *>held)
        if order.blocks > 1 or fragment.runs.count > 1:
            cover_fragment(&transfer.target, shape, &fragment)
            transfer.target.high, transfer.target.owner = high, <PyObject *>held
        access.start(order.owner, &transfer)
        read += sizeof(Order) + order.blocks * sizeof(Run)
        done += fragment.bytes
        shape += 1
    if done != size:
        raise ValueError(f"the orders name {done} bytes, not {size}")
    access.wait()
    return answer


cdef bint read_order(const char *data, i64 size, Order *order, Fragment *fragment) noexcept:
    cdef i64 index
    if size < <i64>sizeof(Order):
        return False
    memcpy(order, data, sizeof(Order))
    if not 0 < order.blocks <= min(<i64>MAX_RUNS, <i64>((size - sizeof(Order)) // sizeof(Run))):
        return False
    fragment[0] = Fragment(0, 0, order.blocks, <const Run *>(data + sizeof(Order)), NULL, 1, 0, 0)
    for index in range(order.blocks):
        if not (0 < fragment.runs[index].length <= LARGEST and 0 < fragment.runs[index].count <= LARGEST):
            return False
        fragment.bytes += fragment.runs[index].length * fragment.runs[index].count
    return True
