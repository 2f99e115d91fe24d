# An origin reads a link's replies: it puts their data in place, and notes what is acknowledged and what was rejected.
# All of this needs the link's lock, and none of it the GIL. A reply that fits no request ends the link.

from libc.errno cimport ENOMEM, EPROTO
from libc.stdlib cimport realloc

from osc_rdma._datatypes.layout cimport copy, unpack
from osc_rdma._system.atomics cimport i64, poke, release
from osc_rdma._transports.messages.devices cimport DEVICE_ERRORS, DEVICE_FAILED
from osc_rdma._transports.messages.format cimport GRANTED, REJECTED, WITHDRAWN, Reply, Request, padded
from osc_rdma._transports.messages.link cimport CREDITS, Expected, LinkState
from osc_rdma._transports.messages.stream cimport Stream, consume, fill_sink, peek_record
from osc_rdma._transports.transfer cimport Grant


cdef inline void acknowledge(LinkState *link, i64 number) noexcept nogil:
    while link.answered < link.added and link.expected[link.answered % CREDITS].number <= number:
        release(&link.answered, link.answered + 1)  # pairs with the acquire in `release_owners`
    release(&link.acknowledged, number)  # pairs with the acquire in `wait_for`, when the agent has read the reply


cdef inline Expected *expected_for(LinkState *link, i64 number) noexcept nogil:
    """Null unless the request of this number has an entry, and is unanswered."""
    cdef i64 index
    for index in range(link.answered, link.added):
        if link.expected[index % CREDITS].number >= number:
            return &link.expected[index % CREDITS] if link.expected[index % CREDITS].number == number else NULL
    return NULL


cdef inline Request *rejection_of(LinkState *link, i64 key) noexcept nogil:
    cdef i64 index
    for index in range(link.rejection_count):
        if link.rejections[index].key == key:
            return &link.rejections[index]
    return NULL


cdef inline void remember_rejection(LinkState *link, const Request *request, i64 number) noexcept nogil:
    cdef const Expected *expected = expected_for(link, number)
    cdef i64 key = -expected.first if expected and expected.first else request.key
    if rejection_of(link, key):
        return
    cdef Request *grown = <Request *>realloc(link.rejections, (link.rejection_count + 1) * sizeof(Request))
    if grown == NULL:
        link.stream.error = ENOMEM
        return
    link.rejections = grown
    grown[link.rejection_count] = request[0]
    grown[link.rejection_count].key = key
    poke(&link.rejection_count, link.rejection_count + 1)


cdef inline void note_grant(LinkState *link, Reply reply) noexcept nogil:
    """Nobody awaits that of a cancelled request."""
    cdef Grant *grant = link.grants
    while grant and grant.number != reply.number:
        grant = grant.next
    if grant:
        release(&grant.outcome, reply.size)  # pairs with the acquire in `poll_for_grant`


cdef inline bint read_replies(LinkState *link) noexcept nogil:
    cdef Stream *stream = &link.stream
    cdef const char *record
    cdef Expected *expected
    cdef Reply reply
    cdef i64 size
    cdef bint moved = False
    stream.readable = True
    while not stream.error:
        if stream.sink_left:
            moved |= fill_sink(stream)
            if stream.sink_left:
                break
            acknowledge(link, link.sinking)
        record = peek_record(stream, sizeof(Reply))
        if record == NULL:
            break
        reply = (<const Reply *>record)[0]
        if reply.size == GRANTED or reply.size == WITHDRAWN:
            note_grant(link, reply)
            consume(stream, sizeof(Reply))
            moved = True
            continue
        if reply.size == DEVICE_FAILED:
            stream.error = DEVICE_ERRORS + (reply.number & 0xffff)
            break
        expected = expected_for(link, reply.number) if reply.size > 0 else NULL
        if expected and expected.size != reply.size and not (reply.size < expected.size and expected.may_be_short):
            expected = NULL
        if not link.acknowledged <= reply.number <= link.sent or not (expected or REJECTED <= reply.size <= 0):
            stream.error = EPROTO
            break
        if expected and expected.streamed:
            consume(stream, sizeof(Reply))
            stream.sink, stream.sink_left, link.sinking = <char *>expected.result.address, reply.size, reply.number
            continue
        size = sizeof(Reply) + (sizeof(Request) if reply.size == REJECTED else padded(reply.size))
        record = peek_record(stream, size)
        if record == NULL:
            break
        if reply.size == REJECTED:
            remember_rejection(link, <const Request *>(record + sizeof(Reply)), reply.number)
        elif expected and expected.result.shape:
            unpack(&expected.result, record + sizeof(Reply), reply.size)
        elif expected:
            copy(<char *>expected.result.address, record + sizeof(Reply), reply.size)
        consume(stream, size)
        acknowledge(link, reply.number)
        moved = True
    return moved
