"""Serve requests for this process's device memory: on a stream of the server's own, through a pinned buffer.

A request that fetches nothing is only begun, so the device works while the next ones arrive. All that this needs is
made when memory is first exposed. It runs under the server lock, without the GIL, and never waits for long.
"""

import functools

cimport cython
from libc.string cimport memcpy

from osc_rdma._datatypes.layout cimport (
    OP_NO_OP, OP_SWAP_IF_EQUAL, Fragment, Operator, Shape, Span, bounds, contiguous, cover_fragment,
)
from osc_rdma._datatypes.reduction cimport allows, element_size
from osc_rdma._memory.device.streams cimport Gpu
from osc_rdma._memory.device.timeline cimport (
    NOT_READY, Entry, Job, Order, Timeline, begin_job, describe, has_kernel, poll, run,
)
from osc_rdma._system.atomics cimport i64, now, relax
from osc_rdma._transports.messages.devices cimport DEVICE_EXPOSURE, Device, DeviceExposure, DeviceWork
from osc_rdma._transports.messages.exposures cimport lock_out_servers, stop_serving
from osc_rdma._transports.messages.format cimport FETCH, REQUEST_ACCUMULATE, Request, operator_of
from osc_rdma._transports.transfer cimport DONE, FAILED, LOCK_BUSY, OUT_OF_RANGE, Status

from osc_rdma._memory.device import driver
from osc_rdma._transports.interface import Memory, Role
from osc_rdma._transports.messages import exposures

cdef enum:
    BUFFER = 8388608
    SPIN = 30_000  # nanoseconds after a launch, within which a small one has run. The next look would be much later


cdef struct Server:
    Device device
    Timeline timeline
    i64 buffer, used  # it is filled from its start again once all of it has been done with
    i64 results       # that have yet to leave it


@cython.final
@cython.internal
cdef class ServerOfGpu:
    cdef Server server

    def __init__(self, Gpu gpu):
        gpu.load_kernels()
        self.server.device = Device(begin_request, poll_work, drop_result)
        self.server.buffer = driver.allocate_pinned(gpu.context, <i64>BUFFER)
        gpu.open_timeline(&self.server.timeline, driver.new_stream(gpu.context))

    def has_reached(self, i64 ticket):
        lock_out_servers()
        cdef int status = poll(&self.server.timeline, ticket)
        stop_serving()
        return status != NOT_READY


cdef dict servers = {}


@cython.final
cdef class ServedMemory:
    """Requests under `key` reach the memory until `withdraw`, before which this must not go."""

    cdef readonly i64 key
    cdef DeviceExposure exposure
    cdef ServerOfGpu owner

    def __init__(self, Gpu gpu not None, i64 address, i64 size, i64 bounce, i64 bounce_size):
        self.owner = servers.get(gpu) or servers.setdefault(gpu, ServerOfGpu(gpu))
        self.exposure = DeviceExposure(&self.owner.server.device, address, size, bounce, bounce_size)
        self.key = exposures.register(Memory(Role.DATA, <i64>&self.exposure, <i64>DEVICE_EXPOSURE)).key

    def withdraw(self):
        """Return a function that says whether the requests which have been begun are over."""
        exposures.withdraw(self.key)
        lock_out_servers()
        cdef i64 ticket = self.owner.server.timeline.issued
        stop_serving()
        return functools.partial(self.owner.has_reached, ticket)


cdef Status wait_briefly(Server *server, DeviceWork *work, i64 ticket) noexcept nogil:
    cdef int status
    while (status := poll(&server.timeline, ticket)) == NOT_READY and now() - server.timeline.checked < SPIN:
        relax()
    work.status = status
    return LOCK_BUSY if status == NOT_READY else FAILED if status else DONE


cdef Status poll_work(DeviceWork *work) noexcept nogil:
    cdef Status status = wait_briefly(<Server *>work.device, work, work.ticket)
    if status == DONE and work.result == NULL:
        work.device = NULL
    return status


cdef void drop_result(DeviceWork *work) noexcept nogil:
    (<Server *>work.device).results -= 1
    work.device, work.result = NULL, NULL


cdef inline bint is_within(i64 low, i64 size, i64 start, i64 length) noexcept nogil:
    return size > 0 and start <= low and size <= length and low - start <= length - size


cdef Status read_order(const DeviceExposure *exposure, const Request *request, const char *data,
                       Job *job) noexcept nogil:
    cdef Order order
    cdef Span span
    if request.size != sizeof(Order) or request.flags & FETCH or request.op == OP_NO_OP:
        return OUT_OF_RANGE
    memcpy(&order, data, sizeof(Order))
    if not (
        is_within(order.address, order.size, exposure.address, exposure.size)
        and is_within(order.bounce, order.size, exposure.bounce, exposure.bounce_size)
        and allows(order.operator) and has_kernel(order.operator) and order.operator.op != OP_SWAP_IF_EQUAL
    ) or order.size % element_size(order.operator):
        return OUT_OF_RANGE
    begin_job(job, order.operator, order.size)
    contiguous(&span, order.address, order.size, NULL)
    describe(job, &job.target, &span, 0, NULL, 0)
    describe(job, &job.result if job.op == OP_NO_OP else &job.source, &span, order.bounce - order.address, NULL, 0)
    return DONE


cdef Status read_fragment(const DeviceExposure *exposure, DeviceWork *work, const Request *request,
                          const Fragment *fragment, const char *data, Job *job) noexcept nogil:
    """The buffer takes the source, the values to compare with, the result and the table of blocks, as far as needed."""
    cdef Server *server = <Server *>exposure.device
    cdef Operator operation = operator_of(request)
    cdef Span span
    cdef Shape shape
    cdef Status status
    cdef i64 low, high, each = (request.size + 127) & -128
    cdef i64 copies = 2 if operation.op == OP_SWAP_IF_EQUAL else operation.op != OP_NO_OP
    cdef i64 table = (16 + fragment.blocks * sizeof(Entry) + 127) & -128 if fragment.blocks else 0
    cdef i64 room = (copies + (request.flags & FETCH != 0)) * each + table
    if not (bounds(fragment, &low, &high) and exposure.address <= low and high <= exposure.address + exposure.size):
        return OUT_OF_RANGE
    if not has_kernel(operation) or not table < room <= BUFFER:
        return OUT_OF_RANGE
    if server.used + room > BUFFER:
        if server.results:
            return LOCK_BUSY
        if (status := wait_briefly(server, work, server.timeline.issued)) != DONE:
            return status
        server.used = 0
    cdef i64 start = server.buffer + server.used
    server.used += room
    begin_job(job, operation, request.size)
    cover_fragment(&span, &shape, fragment)
    describe(job, &job.target, &span, 0, <i64 *>start, table // 8)
    if copies:
        memcpy(<void *>(start + table), data, copies * request.size)
        job.source.address, job.compare = start + table, (start + table + request.size) * (copies == 2)
    if request.flags & FETCH:
        job.result.address = start + table + copies * each
    return DONE


cdef Status begin_request(const DeviceExposure *exposure, DeviceWork *work, const Request *request,
                          const Fragment *fragment, const char *data) noexcept nogil:
    """The data of a request for address 0 is an `Order`."""
    cdef Server *server = <Server *>exposure.device
    cdef Job job
    cdef Status status = OUT_OF_RANGE
    if request.kind == REQUEST_ACCUMULATE and request.offset == 0 and not request.blocks:
        status = read_order(exposure, request, data, &job)
    elif request.kind == REQUEST_ACCUMULATE:
        status = read_fragment(exposure, work, request, fragment, data, &job)
    if status != DONE:
        return status
    cdef const char *result = <const char *>job.result.address if request.flags & FETCH else NULL
    work.status = run(&server.timeline, &job)
    if work.status:
        return FAILED
    work[0] = DeviceWork(&server.device, server.timeline.issued, result, 0)
    server.results += result != NULL
    return DONE
