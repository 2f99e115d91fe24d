"""Serve the requests of one link, in order, without the GIL and without blocking.

Nothing in a request is trusted. One that is malformed ends the link; one that reaches outside what is exposed is
rejected whole. A request that can't go on stays where it is, untouched, and is tried again: none is applied twice.
"""

from libc.errno cimport EIO, ENOMEM, EPROTO
from libc.string cimport memcpy, memset
from posix.uio cimport iovec

from osc_rdma._datatypes.layout cimport (
    MAX_OFFSETS, MAX_RUNS, OP_NO_OP, OP_SWAP_IF_EQUAL, Fragment, Run, bounds, gather, listed_fragment, scatter,
)
from osc_rdma._datatypes.reduction cimport Operands, allows, element_size
from osc_rdma._memory.accumulate_lock cimport SERVER, operate_locked, stripes_of
from osc_rdma._memory.control cimport LockWord
from osc_rdma._memory.region_table cimport ABSENT, DEVICE, FOUND, Anchor, Region, Search, enter, leave, search
from osc_rdma._system.atomics cimport Bell, acquire, compare_swap, fetch_add, load, poke, ring
from osc_rdma._system.linux cimport process_vm_readv, process_vm_writev
from osc_rdma._transports.handlers cimport HANDLERS, Records, apply
from osc_rdma._transports.messages.devices cimport DEVICE_EXPOSURE, DEVICE_FAILED, DeviceExposure
from osc_rdma._transports.messages.exposures cimport MEMORY, REGIONS, WORDS, Exposure, exposure_of
from osc_rdma._transports.messages.format cimport (
    ACKNOWLEDGE, FETCH, GOODBYE, INDEXED, LEND, NO_PLACE, PLACES, PULLED, PULLED_FRAGMENT, RECALLED,
    REJECTED, REQUEST_ACCUMULATE, REQUEST_ADD, REQUEST_APPLY, REQUEST_CANCEL, REQUEST_GET, REQUEST_LOCK,
    REQUEST_LOOK_UP, REQUEST_NOTHING, REQUEST_NOTIFY, REQUEST_PUT, REQUEST_SWAP, STREAMED, THREAD_MARKS, Pattern, Reply,
    Request, Source, claim_chunk, described, operator_of, padded,
)
from osc_rdma._transports.messages.layout_cache cimport recall, remember
from osc_rdma._transports.messages.lock_proxy cimport cancel, contend, forget_proxies
from osc_rdma._transports.messages.stream cimport (
    consume, fill_sink, has_rings, is_flushed, peek_record, push, reserve, reserve_buffered, retract,
)
from osc_rdma._transports.transfer cimport DONE, LOCK_BUSY, OUT_OF_RANGE, Status

cdef enum:
    TURN = 1048576  # bytes' worth of work for one link, before the others have theirs
    OVERHEAD = 2048  # what a request counts as
    REPLY_BATCH = 4096  # bytes in a ring, which the origin may read while the next are made


cdef bint serve(Session *session) noexcept nogil:
    """Do what can be done now, and say whether there was anything."""
    cdef Stream *stream = &session.stream
    cdef Request request
    cdef const char *record
    cdef i64 work = 0, size
    cdef bint moved = False
    poke(&session.stall, RUNNING)
    stream.readable = True
    while not stream.error:
        if stream.sink_left or stream.body_left:
            moved |= go_on_streaming(session)
            if stream.sink_left or stream.body_left:
                break
        if (session.owes_acknowledgement or session.owes_rejection) and not send_pending_acknowledgement(session):
            break
        if work > TURN:
            stream.readable = False  # finish what has been read: nothing would announce it again
            if has_rings(stream):
                break
        record = peek_record(stream, sizeof(Request))
        if record == NULL:
            break
        memcpy(&request, record, sizeof(Request))
        size = record_size(&request, stream)
        if size < 0:
            poke(&stream.error, EPROTO)
            break
        record = peek_record(stream, size)
        if record == NULL or not execute(session, &request, record + sizeof(Request)):
            break
        consume(stream, size)
        session.served += 1
        work += OVERHEAD + (min(request.size, <i64>TURN) if request.kind <= REQUEST_APPLY else 0)
        if has_rings(stream) and stream.written - stream.published >= REPLY_BATCH:
            push(stream)
    if not is_flushed(stream) and not (stream.body_left and moved):
        moved |= push(stream)
    if not has_rings(stream) and not is_flushed(stream) and session.stall == RUNNING:
        poke(&session.stall, FOR_ROOM)
    if session.streaming and not (stream.sink_left or stream.body_left):
        end_streaming(session)
        poke(&session.stall, FOR_ROOM)  # come back for the requests that were read behind it
    return moved or work > 0


cdef i64 record_size(const Request *request, const Stream *stream) noexcept nogil:
    """Negative if the request is malformed."""
    cdef i64 copies = request.kind == REQUEST_PUT
    if request.kind > REQUEST_APPLY:
        return -1 if request.kind > REQUEST_NOTHING else sizeof(Request) + sizeof(i64) * (request.kind == REQUEST_SWAP)
    if request.size <= 0 or request.blocks > (MAX_OFFSETS if request.flags & INDEXED else MAX_RUNS):
        return -1
    if request.flags & (STREAMED if has_rings(stream) else PULLED):
        return -1
    if request.flags & STREAMED:
        return -1 if request.blocks or request.kind >= REQUEST_ACCUMULATE else sizeof(Request)
    if request.kind == REQUEST_APPLY and request.index >= HANDLERS:
        return -1
    if request.kind >= REQUEST_ACCUMULATE:
        if not allows(operator_of(request)) or request.size % element_size(operator_of(request)):
            return -1
        if request.flags & INDEXED and request.size // max(request.blocks, 1) % element_size(operator_of(request)):
            return -1
        if request.op == OP_SWAP_IF_EQUAL and not request.flags & FETCH:
            return -1
        copies = 2 if request.op == OP_SWAP_IF_EQUAL else request.op != OP_NO_OP
    if request.flags & PULLED:
        if request.flags & FETCH or request.size > PULLED_FRAGMENT or request.blocks:
            return -1
        return -1 if request.kind >= REQUEST_ACCUMULATE else sizeof(Request) + sizeof(Source)
    if request.size > stream.fragment or copies * request.size > stream.fragment:
        return -1
    return sizeof(Request) + described(request) + padded(copies * request.size)


cdef inline bint goes_on(Session *session, Status status) noexcept nogil:
    """After a GPU's answer. Its failure ends the link, since that may belong to any of the earlier requests."""
    if status == LOCK_BUSY:
        poke(&session.stall, FOR_LOCK)
    elif status != DONE and begin_reply(session, session.work.status, DEVICE_FAILED, 0):
        push(&session.stream)
        poke(&session.stream.error, EIO)
    return status == DONE


cdef inline bint is_settled(Session *session) noexcept nogil:
    """Whether the requests so far have taken effect. No reply and no signal may overtake those that a GPU has."""
    return session.work.device == NULL or goes_on(session, session.work.device.poll(&session.work))


cdef inline char *reply(Session *session, i64 number, i64 size, i64 room) noexcept nogil:
    return begin_reply(session, number, size, room) if is_settled(session) else NULL


cdef char *begin_reply(Session *session, i64 number, i64 size, i64 room) noexcept nogil:
    """Begin a reply that has `room` bytes after its head, or stall and return null."""
    cdef Stream *stream = &session.stream
    cdef i64 total = sizeof(Reply) + padded(room)
    cdef char *record = reserve(stream, total)
    if record == NULL and not has_rings(stream) and push(stream):
        record = reserve_buffered(stream, total)
    if record == NULL:
        poke(&session.stall, FOR_ROOM)
        return NULL
    if room & 7:
        memset(record + total - 8, 0, 8)
    (<Reply *>record)[0] = Reply(number, size)
    return record + sizeof(Reply)


cdef bint reject(Session *session, const Request *request) noexcept nogil:
    """The reply waits until streamed data has been dropped: the origin frees its buffer when it hears."""
    session.rejected, session.owes_rejection = request[0], True
    session.last_rejected[0] = session.last_rejected[request.thread % THREAD_MARKS] = session.served + 1
    if request.kind == REQUEST_PUT and request.flags & STREAMED:
        session.stream.sink, session.stream.sink_left = NULL, request.size
    return True


cdef inline bint send_pending_acknowledgement(Session *session) noexcept nogil:
    """Send the reply that the last request served is owed. False if there is no room."""
    cdef i64 size = REJECTED if session.owes_rejection else 0
    cdef char *copy = reply(session, session.served, size, sizeof(Request) * session.owes_rejection)
    if copy == NULL:
        return False
    if session.owes_rejection:
        memcpy(copy, &session.rejected, sizeof(Request))
    session.owes_acknowledgement = session.owes_rejection = False
    return True


cdef inline bint is_ours(Session *session, const Request *request, const char *rest) noexcept nogil:
    """False for a chunk that the origin has copied itself."""
    if not request.flags & PULLED or session.last_claimed == session.served + 1:
        return True
    if claim_chunk(session.slot, (<const Source *>rest).offer):
        session.last_claimed = session.served + 1
    return session.last_claimed == session.served + 1


cdef bint execute(Session *session, const Request *request, const char *rest) noexcept nogil:
    """False if the request must be tried again."""
    cdef const Exposure *exposure = exposure_of(request.key)
    cdef bint done = True
    if request.kind <= REQUEST_APPLY:
        if is_ours(session, request, rest):
            done = transfer(session, request, exposure, rest)
    elif not is_settled(session):
        done = False
    elif request.kind == REQUEST_LOOK_UP:
        done = look_up(session, request, exposure)
    elif request.kind == REQUEST_LOCK:
        contend(&session.stream, session.slot, request, session.served + 1)
    elif request.kind == REQUEST_CANCEL:
        cancel(&session.stream, request)
    elif request.kind == REQUEST_NOTHING:
        session.said_goodbye = request.flags & GOODBYE != 0
    else:
        done = atomic(session, request, exposure, rest)
    if done and request.flags & ACKNOWLEDGE and not request.flags & FETCH:
        session.owes_acknowledgement = True
    return done


cdef inline bint is_anchor(const Exposure *exposure, i64 offset) noexcept nogil:
    """Those words of a control block say where its table is, and only its owner writes them."""
    cdef i64 start = <i64>&exposure.control.anchor if exposure.control else 0
    return start <= exposure.address + offset < start + <i64>sizeof(Anchor)


cdef inline i64 block_of(const Exposure *exposure, i64 offset) noexcept nogil:
    """The address of the block that has the word at this offset."""
    cdef i64 block = <i64>exposure.host_lock_block
    cdef i64 start = <i64>&exposure.host_lock_block.host_lock - block if block else 0
    return block if block and start <= offset < start + <i64>sizeof(LockWord) else exposure.address


cdef inline bint follows_rejection(const Session *session, const Request *notification) noexcept nogil:
    cdef i64 rejected = session.last_rejected[notification.thread % THREAD_MARKS]
    return rejected and session.served - rejected < notification.blocks


cdef bint atomic(Session *session, const Request *request, const Exposure *exposure, const char *rest) noexcept nogil:
    cdef i64 old
    cdef char *answer = NULL
    if (
        exposure == NULL or exposure.role != WORDS
        or request.offset & 7 or not <i64>sizeof(Bell) <= request.offset <= exposure.size - 8
        or is_anchor(exposure, request.offset)
    ):
        # A signal may still be on its way when its window is freed; nobody waits for it.
        return reject(session, request) if request.flags & FETCH else True
    if request.flags & FETCH:
        answer = reply(session, session.served + 1, 8, 8)
        if answer == NULL:
            return False
    cdef i64 block = block_of(exposure, request.offset)
    cdef i64 *word = <i64 *>(block + request.offset)
    if request.kind == REQUEST_SWAP:
        old = compare_swap(word, (<i64 *>rest)[0], request.size)
    elif request.kind == REQUEST_ADD:
        old = fetch_add(word, request.size)
    elif follows_rejection(session, request):
        old = fetch_add(word, request.size)
    else:
        old = fetch_add(word, 1)
    if request.kind == REQUEST_NOTIFY or request.size:
        ring(<Bell *>block)
    if answer:
        (<i64 *>answer)[0] = old
    return True


cdef bint pull(const Source *source, void *local, i64 size, bint outward) noexcept nogil:
    cdef iovec here, there
    here.iov_base, there.iov_base, here.iov_len, there.iov_len = local, <void *>source.address, size, size
    if outward:
        return process_vm_writev(source.pid, &here, 1, &there, 1, 0) == size
    return process_vm_readv(source.pid, &here, 1, &there, 1, 0) == size


cdef inline Search find(const Anchor *anchor, i64 offset, Region *region) noexcept nogil:
    return search(anchor, acquire(&anchor.table), 0, offset, region)


cdef inline i64 enter_now(Anchor *anchor) noexcept nogil:
    """Return what `leave` needs."""
    cdef i64 detaches = load(&anchor.detaches)
    while not enter(anchor, detaches):
        detaches = load(&anchor.detaches)
    return detaches


cdef bint look_up(Session *session, const Request *request, const Exposure *exposure) noexcept nogil:
    cdef Region region
    if exposure == NULL or exposure.role != REGIONS:
        return reject(session, request)
    cdef Anchor *anchor = &exposure.control.anchor
    cdef i64 detaches = enter_now(anchor)
    cdef Search outcome = find(anchor, request.offset, &region)
    if outcome == FOUND and request.flags & LEND and session.stream.wire:
        session.stream.wire.lend(session.stream.wire, request.key, &region)
    leave(anchor, detaches)
    if outcome == ABSENT:
        memset(&region, 0, sizeof(Region))
    elif outcome != FOUND:
        poke(&session.stall, FOR_LOCK)
        return False
    cdef char *answer = reply(session, session.served + 1, sizeof(Region), sizeof(Region))
    if answer:
        memcpy(answer, &region, sizeof(Region))
    return answer != NULL


cdef Search cover(const Anchor *anchor, i64 low, i64 high, i64 *shift, bint first) noexcept nogil:
    """Check that regions of host memory cover the range without a gap, all at one shift."""
    cdef Region region
    cdef Search outcome
    while low < high:
        outcome = find(anchor, low, &region)
        if outcome != FOUND:
            return outcome
        if region.flags & DEVICE or (not first and region.address - region.base != shift[0]):
            return ABSENT
        shift[0], first, low = region.address - region.base, False, region.base + region.size
    return FOUND


cdef Search cover_blocks(const Anchor *anchor, const Fragment *fragment, i64 *shift) noexcept nogil:
    """The origin may remember one region where there now are several, with the holes of its datatype between them."""
    cdef i64 repeat, index, block, low
    cdef Search outcome = ABSENT
    cdef Run run
    for repeat in range(fragment.repeats):
        for index in range(fragment.blocks):
            if fragment.runs:
                run = fragment.runs[index]
            else:
                run = Run(fragment.offsets[index], fragment.bytes // fragment.repeats // fragment.blocks, 1, 0)
            for block in range(run.count):
                low = fragment.address + (repeat * fragment.step + run.offset + block * run.stride)
                outcome = cover(anchor, low, low + run.length, shift, outcome != FOUND)
                if outcome != FOUND:
                    return outcome
    return outcome


cdef bint read_blocks(Stream *stream, const Request *request, const char *rest, Fragment *fragment) noexcept nogil:
    """Find a request's runs or offsets, and remember them if it says so: also if it will be rejected.

    False if that ends the link.
    """
    cdef Pattern pattern = (<const Pattern *>rest)[0]
    cdef const void *words = rest + sizeof(Pattern)
    cdef bint has_place = 0 <= pattern.place < PLACES
    if request.flags & RECALLED and has_place:
        words = recall(stream, pattern.place, request)
    elif request.flags & RECALLED or not (has_place or pattern.place == NO_PLACE):
        words = NULL
    elif has_place and not remember(stream, pattern.place, request, words):
        poke(&stream.error, ENOMEM)
        return False
    if words == NULL:
        poke(&stream.error, EPROTO)
        return False
    if request.flags & INDEXED:
        fragment.offsets = <const i64 *>words
    else:
        fragment.runs = <const Run *>words
    fragment.repeats, fragment.step = pattern.repeats, pattern.step
    return True


cdef bint transfer(Session *session, const Request *request, const Exposure *exposure, const char *rest) noexcept nogil:
    cdef Fragment fragment = listed_fragment(request.offset, request.size, NULL, request.blocks)
    cdef i64 low, high, shift = 0, detaches
    if request.blocks and not read_blocks(&session.stream, request, rest, &fragment):
        return False
    rest += described(request)
    if session.work.result or (exposure and exposure.size == DEVICE_EXPOSURE):
        return on_device(session, request, exposure, &fragment, rest)
    if exposure == NULL or exposure.role == WORDS or (request.kind == REQUEST_APPLY and exposure.role != MEMORY):
        return reject(session, request)
    if request.kind == REQUEST_APPLY:  # its handler checks the keys
        return update(session, request, exposure, &fragment, 0, 0, rest)
    if not bounds(&fragment, &low, &high):
        return reject(session, request)
    if exposure.role == MEMORY:
        if low < 0 or high > exposure.size:
            return reject(session, request)
        session.detaches = -1
        return access(session, request, exposure, &fragment, exposure.address, stripes_of(low, high), rest)

    cdef Anchor *anchor = &exposure.control.anchor
    detaches = enter_now(anchor)
    cdef Search outcome = cover(anchor, low, high, &shift, True)
    if outcome == ABSENT:
        outcome = cover_blocks(anchor, &fragment, &shift)
    cdef bint done = False
    session.detaches = detaches
    if outcome == FOUND:
        done = access(session, request, exposure, &fragment, shift, stripes_of(low, high), rest)
    elif outcome == ABSENT:
        done = reject(session, request)
    else:
        poke(&session.stall, FOR_LOCK)
    if not session.streaming:
        leave(anchor, detaches)
    return done


cdef bint on_device(Session *session, const Request *request, const Exposure *exposure, const Fragment *fragment,
                    const char *data) noexcept nogil:
    """A request that fetches stays at the head of its link, begun, until its result has come."""
    cdef const DeviceExposure *memory
    cdef Status status
    cdef char *answer
    if session.work.result == NULL:
        memory = <const DeviceExposure *>exposure.address
        if request.flags & FETCH:  # or else its result would wait for the origin, in a buffer that all links share
            if (answer := reply(session, 0, 0, request.size)) == NULL:
                return False
            retract(&session.stream, answer - sizeof(Reply), sizeof(Reply) + padded(request.size))
        elif session.work.device != memory.device and not is_settled(session):
            return False
        status = memory.device.begin(memory, &session.work, request, fragment, data)
        if status == OUT_OF_RANGE:
            return reject(session, request)
        if not goes_on(session, status) or session.work.result == NULL:
            return status == DONE
    if (answer := reply(session, session.served + 1, request.size, request.size)) != NULL:
        memcpy(answer, session.work.result, request.size)
        session.work.device.drop_result(&session.work)
    return answer != NULL


cdef bint access(Session *session, const Request *request, const Exposure *exposure, const Fragment *fragment,
                 i64 shift, unsigned stripes, const char *data) noexcept nogil:
    cdef Stream *stream = &session.stream
    cdef char *answer
    if request.flags & STREAMED:
        if request.kind == REQUEST_PUT:
            stream.sink, stream.sink_left = <char *>(fragment.address + shift), request.size
        elif reply(session, session.served + 1, request.size, 0):
            stream.body, stream.body_left = <char *>(fragment.address + shift), request.size
        else:
            return False
        session.streaming = request.key
        return True
    if request.flags & PULLED:
        return pull(<const Source *>data, <char *>(fragment.address + shift), request.size,
                    request.kind == REQUEST_GET) or reject(session, request)
    if request.kind == REQUEST_PUT:
        scatter(fragment, shift, data)
        return True
    if request.kind == REQUEST_GET:
        answer = reply(session, session.served + 1, request.size, request.size)
        if answer:
            gather(fragment, shift, answer)
        return answer != NULL
    return update(session, request, exposure, fragment, shift, stripes, data)


cdef bint update(Session *session, const Request *request, const Exposure *exposure, const Fragment *fragment,
                 i64 shift, unsigned stripes, const char *data) noexcept nogil:
    """An accumulate, or a handler."""
    cdef Records records = Records(fragment, operator_of(request), Operands(data, data + request.size, NULL))
    cdef Status status = LOCK_BUSY
    cdef i64 answered = request.size
    if request.flags & FETCH:
        records.operands.result = reply(session, session.served + 1, request.size, request.size)
        if records.operands.result == NULL:
            return False
    if request.kind == REQUEST_APPLY:
        status = apply(request.index, <char *>exposure.address, exposure.size, exposure.control, &records, &answered)
    elif operate_locked(exposure.control, stripes, SERVER, records.operator, fragment, shift, records.operands):
        status = DONE
    if (status != DONE or answered < request.size) and records.operands.result:
        retract(&session.stream, records.operands.result - sizeof(Reply), sizeof(Reply) + padded(request.size))
        if status == DONE:
            reply(session, session.served + 1, answered, answered)  # in the same place, around the same bytes
    if status == LOCK_BUSY:
        poke(&session.stall, FOR_LOCK)
        return False
    return status == DONE or reject(session, request)


cdef bint go_on_streaming(Session *session) noexcept nogil:
    cdef Stream *stream = &session.stream
    if session.streaming and exposure_of(session.streaming) == NULL:
        poke(&stream.error, EPROTO)
        return False
    cdef bint moved = fill_sink(stream) if stream.sink_left else push(stream)
    if not (stream.sink_left or stream.body_left):
        end_streaming(session)
    return moved


cdef void end_streaming(Session *session) noexcept nogil:
    cdef const Exposure *exposure = exposure_of(session.streaming)
    if exposure and session.detaches >= 0:
        leave(&exposure.control.anchor, session.detaches)
    session.streaming = 0


cdef void end_session(Session *session) noexcept nogil:
    end_streaming(session)
    if session.work.result:
        session.work.device.drop_result(&session.work)
    forget_proxies(&session.stream)
