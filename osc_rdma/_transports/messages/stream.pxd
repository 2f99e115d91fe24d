from osc_rdma._memory.region_table cimport Region
from osc_rdma._system.atomics cimport acquire, fence_acquire, i64, peek, poke, release
from osc_rdma._transports.messages.format cimport INLINE_WORDS, Ring

cdef extern from * nogil:
    """
    #ifdef __x86_64__ /* where the compiler's own would fetch for reading, unless told the processor */
    #define osc_prefetch_to_write(address) __asm__ volatile("prefetchw (%0)" :: "r"(address))
    #else
    #define osc_prefetch_to_write(address) __builtin_prefetch(address, 1)
    #endif
    """
    void prefetch_to_write "osc_prefetch_to_write"(const void *address)

cdef enum:
    CLOSED = -1  # in place of an error number
    WRITE_AHEAD = 1024  # bytes


cdef struct Buffer:
    char *data
    i64 start, end


cdef struct Wire:
    # What stands in for a socket on a fabric. The first two return a count of bytes, or an error number negated.
    i64 (*send)(Wire *wire, const char *first, i64 first_size, const char *second, i64 second_size) noexcept nogil
    i64 (*receive)(Wire *wire, char *into, i64 size) noexcept nogil
    void (*close)(Wire *wire) noexcept nogil
    void (*lend)(Wire *wire, i64 exposure, Region *region) noexcept nogil  # at a target: see LEND
    int fd  # may become readable when bytes come, or -1


cdef struct Stream:
    # Records out and records in: over two rings, or else as bytes over a wire or the socket `fd`.
    int fd
    Wire *wire
    i64 error  # at the target of a ring, `has_ring_requests` reads it without the lock
    i64 fragment
    Buffer outgoing  # a socket's batch, or the pending list of a full ring
    Buffer incoming
    void *remembered  # this end's part of layout_cache.pxd, or null

    Ring *writing
    Ring *reading
    i64 capacity
    i64 written, published, freed  # the writer's own tail, the tail in the ring, and the head when last read
    i64 read, returned, arrived    # the reader's own head, the head in the ring, and the tail when last read
    i64[INLINE_WORDS] inlined      # the records from `inlined_from` to `arrived`, unless the former is -1
    i64 inlined_from

    const char *body  # goes out after the batch, from where it lies
    i64 body_left
    int[2] pipe       # if open, takes references to the body's pages, which must not change until acknowledged
    i64 piped
    char *sink        # takes the next bytes that come in; null drops them
    i64 sink_left
    bint readable     # the socket may hold more
    bint peeks        # see `read_socket`
    i64 peeked, last_size
    bint unanswered   # nothing has been sent since those bytes came


cdef bint open_stream(Stream *stream, int fd, Wire *wire) noexcept nogil
cdef void lend_pages(Stream *stream) noexcept nogil
cdef void open_rings(Stream *stream, Ring *writing, Ring *reading, i64 capacity) noexcept nogil
cdef void close_stream(Stream *stream) noexcept nogil
cdef object describe(int error)
cdef char *reserve_buffered(Stream *stream, i64 size) noexcept nogil
cdef bint push(Stream *stream) noexcept nogil
cdef const char *receive(Stream *stream, i64 size) noexcept nogil
cdef bint fill_sink(Stream *stream) noexcept nogil


cdef inline bint has_rings(const Stream *stream) noexcept nogil:
    return stream.writing != NULL


cdef inline i64 stride(Stream *stream, i64 position, i64 size) noexcept nogil:
    """How far a record moves a count: no further than the end of the lap."""
    return min(size, stream.capacity - (position & (stream.capacity - 1)))


cdef inline char *place_in(Stream *stream, Ring *ring, i64 position) noexcept nogil:
    return <char *>(ring + 1) + (position & (stream.capacity - 1))


cdef inline char *reserve_in_ring(Stream *stream, i64 size) noexcept nogil:
    """Take room for a record, or return null. The next `push` publishes it."""
    cdef i64 end = stream.written + stride(stream, stream.written, size)
    if end - stream.freed > stream.capacity:
        stream.freed = acquire(&stream.writing.head)  # pairs with the release in `consume`
        if end - stream.freed > stream.capacity:
            return NULL
    cdef char *record = place_in(stream, stream.writing, stream.written)
    prefetch_to_write(place_in(stream, stream.writing, end + WRITE_AHEAD))  # the reader has it, from the last lap
    stream.written = end
    return record


cdef inline bint is_flushed(Stream *stream) noexcept nogil:
    return stream.outgoing.start == stream.outgoing.end and not stream.body_left and stream.written == stream.published


cdef inline bint is_unread(Stream *stream) noexcept nogil:
    return peek(&stream.reading.tail) & ~INLINE_WORDS != peek(&stream.read)


cdef inline bint read_tail(Stream *stream) noexcept nogil:
    """Return whether new records have come. The tail is a sequence lock on the inlined ones."""
    cdef i64 tail = acquire(&stream.reading.tail)  # pairs with the release in `publish`
    cdef i64 index, words = tail & INLINE_WORDS
    stream.arrived, stream.inlined_from = tail - words, -1
    if words and stream.arrived - stream.read == 8 * words:
        for index in range(INLINE_WORDS):
            stream.inlined[index] = peek(&stream.reading.inlined[index])
        fence_acquire()  # pairs with the fence in `publish`
        if peek(&stream.reading.tail) == tail:
            stream.inlined_from = stream.read
    return stream.arrived != stream.read


cdef inline const char *peek_record(Stream *stream, i64 size) noexcept nogil:
    """The first `size` bytes of the next record, or null if they aren't all here."""
    if not has_rings(stream):
        return receive(stream, size)
    if stream.read == stream.arrived and not read_tail(stream):
        return NULL
    if stream.inlined_from >= 0:
        return <char *>stream.inlined + stream.read - stream.inlined_from
    return place_in(stream, stream.reading, stream.read)


cdef inline void consume(Stream *stream, i64 size) noexcept nogil:
    if not has_rings(stream):
        stream.incoming.start += size
        stream.last_size = size
        return
    poke(&stream.read, stream.read + stride(stream, stream.read, size))
    # Slots are freed lazily, to spare the cache line. What is held back always leaves room for the largest record.
    if stream.read - stream.returned >= stream.fragment:
        stream.returned = stream.read
        release(&stream.reading.head, stream.read)


cdef inline void retract(Stream *stream, const char *record, i64 size) noexcept nogil:
    """Give back the room that was taken last."""
    if stream.outgoing.start == stream.outgoing.end:
        stream.written -= stride(stream, record - place_in(stream, stream.writing, 0), size)
    else:
        stream.outgoing.end -= size + sizeof(i64) * has_rings(stream)


cdef inline char *reserve(Stream *stream, i64 size) noexcept nogil:
    """Room for a reply, or null."""
    return reserve_in_ring(stream, size) if has_rings(stream) else reserve_buffered(stream, size)
