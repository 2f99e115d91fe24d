"""Records over a pair of rings, a socket or a fabric's wire. Nothing here blocks, and all memory is bounded."""

import os

from libc.errno cimport EAGAIN, ECONNRESET, EINTR, errno
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy, memmove, memset
from posix.fcntl cimport O_CLOEXEC, O_NONBLOCK, fcntl
from posix.uio cimport iovec
from posix.unistd cimport close

from osc_rdma._system.atomics cimport fence_release
from osc_rdma._system.linux cimport (
    F_SETPIPE_SZ, MSG_DONTWAIT, MSG_MORE, MSG_NOSIGNAL, MSG_PEEK, MSG_TRUNC, SOL_TCP, SPLICE_F_MORE, SPLICE_F_NONBLOCK,
    TCP_QUICKACK, ignores_sigpipe, msghdr, pipe2, recv, send, sendmsg, set_errno, setsockopt, splice, vmsplice,
)
from osc_rdma._transports.messages.format cimport SOCKET_FRAGMENT, ring_fragment

cdef enum:
    BUFFER = 589824    # more than two of the largest records
    PIPE = 262144
    LENT_FROM = 131072  # bytes: for fewer, the two further system calls cost more than the copy
    READ_AHEAD = 8192  # beyond what is asked for: enough for a batch, little enough that bulk data isn't staged
    GUESSED = 131072   # up to here a record is taken to be as large as the last, so that one call reads it


cdef bint open_stream(Stream *stream, int fd, Wire *wire) noexcept nogil:
    """Over a socket; or with an `fd` of -1, over a wire."""
    memset(stream, 0, sizeof(Stream))
    stream.fd, stream.wire = fd, wire
    stream.fragment, stream.pipe[0] = SOCKET_FRAGMENT, -1
    stream.outgoing.data, stream.incoming.data = <char *>malloc(BUFFER), <char *>malloc(BUFFER)
    return stream.outgoing.data != NULL and stream.incoming.data != NULL


cdef void lend_pages(Stream *stream) noexcept nogil:
    """From now on the kernel sends bodies from their own pages, without its copy; if there is a pipe to be had."""
    if stream.fd >= 0 and stream.pipe[0] == -1 and pipe2(stream.pipe, O_NONBLOCK | O_CLOEXEC) == 0:
        fcntl(stream.pipe[0], F_SETPIPE_SZ, <int>PIPE)


cdef void open_rings(Stream *stream, Ring *writing, Ring *reading, i64 capacity) noexcept nogil:
    memset(stream, 0, sizeof(Stream))
    stream.fd, stream.fragment = -1, ring_fragment(capacity)
    stream.writing, stream.reading, stream.capacity = writing, reading, capacity


cdef void close_stream(Stream *stream) noexcept nogil:
    if stream.wire:
        stream.wire.close(stream.wire)
    if stream.fd >= 0:
        close(stream.fd)
    if stream.fd >= 0 and stream.fragment and stream.pipe[0] >= 0:
        close(stream.pipe[0])
        close(stream.pipe[1])
    free(stream.outgoing.data)
    free(stream.incoming.data)
    free(stream.remembered)


cdef object describe(int error):
    """A stream's `error` in words, or None if it has none."""
    if error == CLOSED:
        return "it closed the connection"
    return os.strerror(error) if error else None


cdef inline void compact(Buffer *buffer, i64 keep_alignment) noexcept nogil:
    cdef i64 start = buffer.start & keep_alignment
    memmove(buffer.data + start, buffer.data + buffer.start, buffer.end - buffer.start)
    buffer.start, buffer.end = start, start + buffer.end - buffer.start


cdef char *reserve_buffered(Stream *stream, i64 size) noexcept nogil:
    """Take room in the batch or in the pending list, or return null."""
    cdef Buffer *outgoing = &stream.outgoing
    cdef i64 prefix = sizeof(i64) if has_rings(stream) else 0  # the pending list keeps each record's size
    if outgoing.data == NULL:
        outgoing.data = <char *>malloc(BUFFER)
    if outgoing.data == NULL or stream.body_left:
        return NULL
    if outgoing.end + prefix + size > BUFFER:
        if outgoing.end - outgoing.start + prefix + size > BUFFER // 2:
            return NULL
        compact(outgoing, 7)
    if prefix:
        (<i64 *>(outgoing.data + outgoing.end))[0] = size
    outgoing.end += prefix + size
    return outgoing.data + outgoing.end - size


cdef bint push(Stream *stream) noexcept nogil:
    """Send what can be sent now. Say whether anything moved."""
    cdef bint moved = push_ring(stream) if has_rings(stream) else push_socket(stream)
    if stream.outgoing.start == stream.outgoing.end:
        stream.outgoing.start = stream.outgoing.end = 0
    return moved


cdef inline bint push_ring(Stream *stream) noexcept nogil:
    cdef Buffer *pending = &stream.outgoing
    cdef char *record
    cdef i64 size
    while pending.start < pending.end:
        size = (<i64 *>(pending.data + pending.start))[0]
        record = reserve_in_ring(stream, size)
        if record == NULL:
            break
        memcpy(record, pending.data + pending.start + sizeof(i64), size)
        pending.start += sizeof(i64) + size
    if stream.published == stream.written:
        return False
    publish(stream)
    return True


cdef inline void publish(Stream *stream) noexcept nogil:
    cdef const char *batch = place_in(stream, stream.writing, stream.published)
    cdef i64 index, word, words = (stream.written - stream.published) // 8
    if words > INLINE_WORDS or stride(stream, stream.published, 8 * words + 1) <= 8 * words:
        words = 0  # too large, or its last record may run on into the slack
    if words:
        release(&stream.writing.tail, stream.published)
        fence_release()  # pairs with the fence in `read_tail`: who sees a new word sees that the tail has changed
    for index in range(words):
        memcpy(&word, batch + 8 * index, 8)
        poke(&stream.writing.inlined[index], word)
    stream.published = stream.written
    release(&stream.writing.tail, stream.written + words)  # pairs with the acquire in `read_tail`


cdef i64 splice_body(Stream *stream) noexcept nogil:
    cdef iovec rest
    cdef i64 count
    if not stream.piped:
        rest.iov_base, rest.iov_len = <void *>stream.body, stream.body_left
        count = vmsplice(stream.pipe[1], &rest, 1, SPLICE_F_NONBLOCK)
        if count <= 0:  # memory of a kind that can't be lent, or a filter that refuses the call
            return send(stream.fd, stream.body, stream.body_left, MSG_DONTWAIT | MSG_NOSIGNAL)
        stream.piped = count
    count = splice(stream.pipe[0], NULL, stream.fd, NULL, stream.piped,
                   SPLICE_F_NONBLOCK | (SPLICE_F_MORE if stream.piped < stream.body_left else 0))
    stream.piped -= max(count, 0)
    return count


cdef inline i64 as_call(i64 result) noexcept nogil:
    """A wire's result as a system call would give it."""
    if result < 0:
        set_errno(-result)
    return max(result, -1)


cdef inline bint push_socket(Stream *stream) noexcept nogil:
    cdef Buffer *batch = &stream.outgoing
    cdef iovec[2] parts
    cdef msghdr message
    cdef i64 batched = batch.end - batch.start, sent
    if stream.error or not (batched or stream.body_left):
        return False
    if stream.wire:
        sent = as_call(stream.wire.send(stream.wire, batch.data + batch.start, batched, stream.body, stream.body_left))
    # `splice` has no flag against SIGPIPE. Python ignores that signal, but a program may have changed that.
    elif stream.piped or (stream.body_left >= LENT_FROM and stream.pipe[0] >= 0 and ignores_sigpipe()):
        sent = batched and send(stream.fd, batch.data + batch.start, batched, MSG_DONTWAIT | MSG_NOSIGNAL | MSG_MORE)
        if sent == batched:
            sent = splice_body(stream)
            sent = sent if sent < 0 and not batched else batched + max(sent, 0)
    elif stream.body_left:
        parts[0].iov_base, parts[0].iov_len = batch.data + batch.start, batched
        parts[1].iov_base, parts[1].iov_len = <void *>stream.body, stream.body_left
        memset(&message, 0, sizeof(message))
        message.msg_iov, message.msg_iovlen = parts, 2
        sent = sendmsg(stream.fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL)
    else:
        sent = send(stream.fd, batch.data + batch.start, batched, MSG_DONTWAIT | MSG_NOSIGNAL)
    if sent < 0:
        if errno != EAGAIN and errno != EINTR:
            stream.error = errno
        return False
    batch.start += min(sent, batched)
    stream.unanswered = False
    if sent > batched:
        stream.body += sent - batched
        stream.body_left -= sent - batched
    return True


cdef inline void drop_peeked(Stream *stream) noexcept nogil:
    cdef int off = 0
    if stream.unanswered:  # or else TCP would acknowledge every such message with a packet of its own
        setsockopt(stream.fd, SOL_TCP, TCP_QUICKACK, &off, sizeof(off))
    if recv(stream.fd, NULL, stream.peeked, MSG_DONTWAIT | MSG_TRUNC) != stream.peeked:
        stream.error = ECONNRESET
    stream.peeked = 0


cdef i64 read_socket(Stream *stream, char *into, i64 size, bint peek=False) noexcept nogil:
    """Taking bytes out of a socket frees buffers, and may send a packet. With `peek`, that waits until the next read,
    which is after they have been acted on.
    """
    if stream.peeked and stream.readable:
        drop_peeked(stream)
    if stream.error or not stream.readable:
        return 0
    cdef i64 count
    if stream.wire:
        count = as_call(stream.wire.receive(stream.wire, into, size))
    else:
        count = recv(stream.fd, into, size, MSG_DONTWAIT | (MSG_PEEK if peek else 0))
    if peek and count > 0:
        stream.peeked, stream.unanswered = count, count < size
    stream.readable = count == size
    if count == 0:
        stream.error = CLOSED
    elif count < 0 and errno != EAGAIN and errno != EINTR:
        stream.error = errno
    return max(count, 0)


cdef const char *receive(Stream *stream, i64 size) noexcept nogil:
    cdef Buffer *incoming = &stream.incoming
    cdef i64 missing = size - (incoming.end - incoming.start)
    cdef bint is_new = missing == size
    cdef i64 wanted = missing + READ_AHEAD + (stream.last_size if is_new and stream.last_size < GUESSED else 0)
    if incoming.start & 7 or (missing > 0 and (is_new or incoming.end + wanted > BUFFER)):
        compact(incoming, 0)
    if missing > 0:
        incoming.end += read_socket(stream, incoming.data + incoming.end, wanted, stream.peeks and is_new)
    return incoming.data + incoming.start if incoming.end - incoming.start >= size else NULL


cdef bint fill_sink(Stream *stream) noexcept nogil:
    """Move what has arrived into the sink. Say whether anything moved."""
    cdef Buffer *incoming = &stream.incoming
    cdef i64 before = stream.sink_left, count = min(stream.sink_left, incoming.end - incoming.start)
    if stream.sink:
        memcpy(stream.sink, incoming.data + incoming.start, count)
    incoming.start += count
    if count < stream.sink_left:
        if stream.sink:
            count += read_socket(stream, stream.sink + count, stream.sink_left - count)
        else:
            count += read_socket(stream, incoming.data, min(stream.sink_left - count, <i64>BUFFER))
    stream.sink_left -= count
    if stream.sink:
        stream.sink += count
    return stream.sink_left < before
