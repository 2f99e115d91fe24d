"""Transfers whose target or whose operands lie on a device. They need the GIL, but run no bytecode once warm.

    the target's memory    the operands                        the transfer
    mapped here            on the GPU that maps it, or host's  is one launch, on the operands' stream
    not mapped             in host memory                      goes to the target's agent
    any other                                                  is staged, and then comes back as one of those

Every accumulate is made of the device's atomics: by our kernel, or by the agent's if ours are none on that device.
Elements that have no atomics are changed under the accumulate lock, which the host holds, and so waits for.
"""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING
from cpython.ref cimport PyObject

from osc_rdma._core.domain cimport Domain
from osc_rdma._core.flush cimport complete_transfers
from osc_rdma._core.protocols.remote_accumulate cimport accumulate_in_fragments
from osc_rdma._core.protocols.rounds cimport apply_in_rounds
from osc_rdma._core.protocols.staging cimport Staging, cut, hand_to_agent, new_staging
from osc_rdma._core.spans cimport owner_of
from osc_rdma._core.target cimport counters_of
from osc_rdma._datatypes.layout cimport Span, contiguous
from osc_rdma._memory.device.foreign cimport ForeignBuffer
from osc_rdma._memory.device.launches cimport is_atomic, launch
from osc_rdma._memory.device.streams cimport Gpu, Stream, gpu_numbered
from osc_rdma._memory.device.timeline cimport Copy, byte_operator, has_kernel
from osc_rdma._system.atomics cimport Bell, fetch_add, i64, peek, poke, ring
from osc_rdma._transports.endpoint cimport Completion, Part, count_transfer, flush_now
from osc_rdma._transports.transfer cimport (
    ACCUMULATE, APPLY, ON_DEVICE, PUT, Transfer, enter_region, is_contiguous, leave_region,
)

from mpi4py import MPI

from osc_rdma._system.errors import Error

cdef enum:  # bytes
    LISTED = 16384   # of a put that waits to leave with others
    CHUNK = 262144   # of an operand in host memory: the device takes one while the processor copies the next
    BOUNCED = 65536  # from which a transfer goes through a bounce buffer


cdef struct Notification:
    char *counters
    i64 offset


cdef void notify(void *argument) noexcept nogil:
    """In a thread of the driver's. A kernel's atomics would not be atomic with those of the processors."""
    cdef Notification *notification = <Notification *>argument
    fetch_add(<i64 *>(notification.counters + notification.offset), 1)
    ring(<Bell *>notification.counters)


@cython.final
@cython.internal
cdef class DeviceEndpoint(Endpoint):
    cdef Peer peer
    cdef Step step
    cdef Staging staging
    cdef dict mappings   # by descriptor
    cdef dict tickets    # by stream: the last that a flush must wait for
    cdef Stream updater  # of the last accumulate, and its ticket
    cdef i64 update
    cdef bint has_sent_updates  # to the agent

    def statistics(self):
        counts = self.staging.counts
        return Endpoint.statistics(self) + [("staged", counts.operations, counts.bytes, 0)]

    cdef int start(self, Transfer *transfer) except -1:
        """If this leaves the transfer unaimed, nothing has been done."""
        cdef const Span *operand = first_on_device(transfer)
        if transfer.aim.memory != ON_DEVICE:
            return stage(self, transfer, None)
        if transfer.kind == APPLY:
            return apply_in_rounds(self.peer, transfer, self.step)
        mapping = self.mappings.get(transfer.aim.remote.rdma_key) or map_target(self, transfer, operand)
        if mapping is None:
            return 0
        cdef Gpu gpu = mapping.gpu
        cdef bint updates = transfer.kind == ACCUMULATE
        cdef bint is_mapped = gpu is not None and not mapping.bounce and (mapping.has_atomics or not updates)
        cdef bint needs_lock = updates and not (
            transfer.is_locked or is_atomic(transfer.operator, &transfer.target, transfer.aim.remote.address))
        if not (is_mapped or is_served(self.peer)):
            raise Error(MPI.ERR_UNSUPPORTED_OPERATION, f"the device memory of rank {self.rank} can't be mapped for "
                                                       "this operation, and no allowed transport reaches its agent")
        if operand and not (is_mapped and suits_kernel(transfer, operand, gpu)):
            may_bounce = (
                mapping.bounce and operand.device == gpu.number and is_contiguous(transfer) and not needs_lock
                and transfer.target.bytes >= BOUNCED and not (transfer.source.bytes and transfer.result.bytes)
            )
            return stage(self, transfer, mapping if may_bounce else None)
        if updates and peek(&self.peer.target.staged_updates) and not (transfer.is_staged or transfer.is_locked):
            self.staging.complete_all(False)
        if needs_lock:
            return update_under_lock(self, transfer, operand)
        if not transfer.is_staged:
            count_transfer(&self.counts if is_mapped else &self.staging.counts, transfer)
        if is_mapped:
            return enqueue(self, transfer, mapping, operand)
        self.has_sent_updates |= updates
        return hand_to_agent(self.peer, transfer)

    cdef int complete_all(self, bint local) except -1:
        """A failure is left for the flush to report, so that an unlock goes through."""
        self.staging.complete_all(local)
        for stream, ticket in list(self.tickets.items()):
            try:
                (<Stream>stream).wait(ticket, self.progress)
            except MPI.Exception as error:
                self.peer.late_error = self.peer.late_error or error
            if self.tickets.get(stream) == ticket:
                del self.tickets[stream]
            if self.updater is stream and self.update <= ticket:
                self.updater = None
        return self.close_mappings(False)

    cpdef int close_mappings(self, bint all) except -1:
        """Those of regions that have been detached, or `all`; unless a transfer may still use them."""
        if not (all or self.peer.regions is not None) or self.mappings is self.transport.own:
            return 0
        for descriptor, mapping in list(self.mappings.items()):
            if (all or peek(<i64 *><i64>mapping.withdrawn)) and not (self.tickets or self.staging.chunks):
                if self.mappings.pop(descriptor, None) is not None:
                    mapping.close()
                    mapping.reader = None
        return 0

    cdef bint drive(self, Part part, Completion completion, bint block) except -1:
        stream, ticket = part.request
        if block:
            (<Stream>stream).wait(ticket, self.progress)
        return (<Stream>stream).has_reached(ticket)


cdef Endpoint device_of(Peer peer, Step step):
    cdef DeviceEndpoint endpoint
    if peer.device is None:
        devices = peer.domain.devices()
        endpoint = DeviceEndpoint(devices, peer.rank)
        endpoint.peer, endpoint.step, endpoint.staging, endpoint.tickets = peer, step, new_staging(peer, step), {}
        endpoint.mappings = devices.own if peer.rank == (<Domain>peer.domain).rank else {}
        if peer.device is None:  # or another thread was quicker
            poke(&peer.target.has_other_queues, True)
            peer.device = endpoint
    return peer.device


cdef int finish_staged(Peer peer) except -1:
    return (<DeviceEndpoint>peer.device).staging.complete_all(False)


cdef inline bint is_served(Peer peer) noexcept:
    return peer.endpoint is not None and peer.endpoint.applies


cdef inline const Span *first_on_device(const Transfer *transfer) noexcept:
    if transfer.source.device:
        return &transfer.source
    return &transfer.result if transfer.result.device else transfer.device_compare


cdef inline bint is_beside(const Span *span, const Span *operand) noexcept:
    return span == NULL or not span.device or (span.device == operand.device and span.stream == operand.stream)


cdef bint suits_kernel(const Transfer *transfer, const Span *operand, Gpu gpu) noexcept:
    """Whether one launch on the operand's stream can take all operands where they lie."""
    cdef const Span *source = &transfer.source
    cdef const Span *result = &transfer.result
    if transfer.kind == ACCUMULATE and not has_kernel(transfer.operator):
        return False
    if source.device and result.device and source.low < result.high and result.low < source.high:
        if source.address != result.address or source.shape != result.shape:  # a thread could overwrite another's
            return False
    return operand.device == gpu.number and is_beside(result, operand) and is_beside(transfer.device_compare, operand)


cdef object map_target(DeviceEndpoint self, Transfer *transfer, const Span *operand):
    """None if a region has been detached since the transfer was aimed."""
    cdef i64 descriptor = transfer.aim.remote.rdma_key
    if not enter_region(transfer):
        return None
    try:
        gpu = gpu_numbered(operand.device) if operand else None
        mapping = self.transport.map_device(self.rank, descriptor, gpu, is_served(self.peer))
    finally:
        leave_region(transfer)
    if mapping.withdrawn and self.mappings.setdefault(descriptor, mapping) is not mapping:  # another thread was quicker
        mapping.close()
        return self.mappings[descriptor]
    return mapping


cdef int stage(DeviceEndpoint self, Transfer *transfer, mapping) except -1:
    count_transfer(&self.staging.counts, transfer)
    return self.staging.add(transfer, mapping)


cdef int update_under_lock(DeviceEndpoint self, Transfer *transfer, const Span *operand) except -1:
    """Nobody is kept waiting for the program's own kernels."""
    if operand:
        gpu_numbered(operand.device).stream(operand.stream).synchronize(self.progress)
    complete_transfers(&self.peer.target, False, True)
    return accumulate_in_fragments(self.peer, transfer, self.step)


cdef int follow_updates(DeviceEndpoint self, Stream stream, owner) except -1:
    """An accumulate must not overtake an earlier one, on another stream or at the agent."""
    cdef Stream earlier = self.updater
    cdef i64 ticket = self.update
    if self.has_sent_updates:
        flush_now(self.peer.endpoint, False)
        self.has_sent_updates = False
    if earlier is not None and earlier is not stream and not earlier.has_reached(ticket):
        stream.add_step(NULL, earlier.timeline.word, ticket, (earlier, owner))
    return 0


cdef int enqueue(DeviceEndpoint self, Transfer *transfer, mapping, const Span *operand) except -1:
    cdef Gpu gpu = mapping.gpu
    cdef i64 shift = transfer.aim.remote.address + <i64>mapping.shift, handle = gpu.own_stream, ticket = 0, done = 0
    cdef bint has_host_operand = operand == NULL or (transfer.source.bytes > 0 and transfer.result.bytes > 0 and not (
        transfer.source.device and transfer.result.device))
    cdef Transfer piece
    cdef Span compare
    cdef Part part
    cdef char *counters
    owner = None
    if operand:
        handle, owner = operand.stream, owner_of(operand)
    elif mapping.buffer is not None:  # on our own memory, follow our own kernels
        owner = (<ForeignBuffer>mapping.buffer).renewed()
        handle = (<ForeignBuffer>owner).stream
    cdef Stream stream = gpu.stream(handle)
    if transfer.kind == ACCUMULATE:
        follow_updates(self, stream, owner)
    elif transfer.kind == PUT and operand and is_contiguous(transfer) and transfer.target.bytes <= LISTED:
        if not transfer.completion:
            stream.make_room(self.progress)
            ticket = stream.add_copy(Copy(transfer.target.address + shift, operand.address, operand.bytes), owner)
            done = transfer.target.bytes
            self.tickets[stream] = ticket
    contiguous(&compare, <i64>transfer.compare, transfer.target.bytes if transfer.compare else 0, NULL)
    while done < transfer.target.bytes:
        cut(&piece, transfer, done, CHUNK if has_host_operand else transfer.target.bytes)
        piece.target.owner = <PyObject *>owner
        stream.make_room(self.progress)
        ticket = launch(
            stream, transfer.operator if transfer.kind == ACCUMULATE else byte_operator(transfer.kind == PUT),
            &piece.target, shift, &piece.source, &piece.result, transfer.device_compare or &compare)
        done += piece.target.bytes
        self.tickets[stream] = ticket
        if transfer.kind == ACCUMULATE:
            self.updater, self.update = stream, ticket
    cdef Notification notification = Notification(NULL, transfer.notify)
    if transfer.notify and (counters := counters_of(&self.peer.target).mapped) != NULL:
        notification.counters = counters
        argument = (<char *>&notification)[:sizeof(Notification)]
        self.tickets[stream] = stream.add_step(notify, <i64>PyBytes_AS_STRING(argument), 0, (argument, owner))
        transfer.notify = 0
    if transfer.completion:
        part = (<Completion>transfer.completion).add(self)
        part.request, part.mark.lane = (stream, ticket), stream.timeline.number
    return 0
