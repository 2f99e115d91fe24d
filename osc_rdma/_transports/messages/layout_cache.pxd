# Lists of blocks that a target remembers for one link, so that an irregular datatype is described only once.
#
# The origin alone decides, under the link's lock, which place holds which list, and says so in the requests that use
# them. Those are served in order, so both ends always agree; both forget everything with the link. A list holds
# offsets, and nothing about any memory: the target checks a recalled one like one that has just come.

from libc.stdlib cimport calloc
from libc.string cimport memcpy

from osc_rdma._datatypes.layout cimport MAX_OFFSETS, Fragment
from osc_rdma._system.atomics cimport i64
from osc_rdma._transports.messages.format cimport INDEXED, PLACES, Request, list_size
from osc_rdma._transports.messages.stream cimport Stream, has_rings

cdef enum:
    WORTH_REMEMBERING = 16  # blocks


cdef struct CacheEntry:
    # What the origin knows of one of the target's places.
    i64 name, blocks


cdef struct Directory:
    i64 oldest
    CacheEntry[PLACES] places


cdef struct List:
    # One of the target's places.
    i64 blocks
    i64 indexed
    i64[MAX_OFFSETS] words


cdef inline Directory *directory_for(Stream *stream, const Fragment *fragment) noexcept nogil:
    """Null if the fragment's list is not to be remembered. A ring carries one as fast as the target recalls it."""
    if not fragment.name or fragment.blocks < WORTH_REMEMBERING or has_rings(stream):
        return NULL
    if stream.remembered == NULL:
        stream.remembered = calloc(1, sizeof(Directory))
    return <Directory *>stream.remembered


cdef inline CacheEntry *find_place(Directory *directory, const Fragment *fragment) noexcept nogil:
    cdef int index
    for index in range(PLACES):
        if directory.places[index].name == fragment.name and directory.places[index].blocks == fragment.blocks:
            return &directory.places[index]
    return NULL


cdef inline CacheEntry *take_place(Directory *directory, const Fragment *fragment) noexcept nogil:
    """Give the oldest place to the fragment, whose request has been claimed."""
    cdef CacheEntry *place = &directory.places[directory.oldest]
    directory.oldest = (directory.oldest + 1) % PLACES
    place.name, place.blocks = fragment.name, fragment.blocks
    return place


cdef inline bint remember(Stream *stream, i64 place, const Request *request, const void *words) noexcept nogil:
    """False if there is no memory. Only the pages of places that are used take any."""
    if stream.remembered == NULL:
        stream.remembered = calloc(PLACES, sizeof(List))
    if stream.remembered == NULL:
        return False
    cdef List *kept = <List *>stream.remembered + place
    kept.blocks, kept.indexed = request.blocks, request.flags & INDEXED
    memcpy(kept.words, words, list_size(request))
    return True


cdef inline const void *recall(const Stream *stream, i64 place, const Request *request) noexcept nogil:
    """Null unless the place holds as many blocks as the request says, and of its kind."""
    if stream.remembered == NULL:
        return NULL
    cdef const List *kept = <const List *>stream.remembered + place
    if kept.blocks != request.blocks or kept.indexed != request.flags & INDEXED:
        return NULL
    return &kept.words[0]
