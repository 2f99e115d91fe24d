"""Tell other hosts whether a neighbour has ended. It is `Address.has_ended`, for a thread without the GIL.

A provider holds on to a connection for good, so a search for a dead rank asks one rank of each host about the others.
"""

from libc.errno cimport ECONNREFUSED, errno
from libc.stdlib cimport calloc
from libc.string cimport memcpy
from posix.unistd cimport close

from osc_rdma._transports.ofi.posting cimport lock, unlock

cdef extern from "<sys/un.h>" nogil:
    struct sockaddr_un:
        unsigned short sun_family
        char[108] sun_path

cdef extern from "<sys/socket.h>" nogil:
    enum: AF_UNIX, SOCK_DGRAM, SOCK_CLOEXEC
    int socket(int family, int kind, int protocol)
    int connect(int fd, const void *address, unsigned size)


cdef struct Neighbour:
    i64 identity
    sockaddr_un address
    unsigned size
    Neighbour *next


cdef Neighbour *neighbours = NULL  # under the lock of posting.pyx


cdef Neighbour *find(i64 identity) noexcept nogil:
    cdef Neighbour *each = neighbours
    while each and each.identity != identity:
        each = each.next
    return each


def watch(i64 identity, bytes name):
    """`name` is that of the neighbour's socket. Without memory for it, its end goes unreported."""
    global neighbours
    cdef Neighbour *added
    if not lock():
        return
    if find(identity) == NULL and (added := <Neighbour *>calloc(1, sizeof(Neighbour))) != NULL:
        added.identity, added.address.sun_family, added.size = identity, AF_UNIX, sizeof(unsigned short) + len(name)
        memcpy(added.address.sun_path, <char *>name, len(name))
        added.next, neighbours = neighbours, added
    unlock()


cdef bint has_ended(i64 identity) noexcept nogil:
    """Needs the lock. False if that can't be known."""
    cdef const Neighbour *neighbour = find(identity)
    cdef int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0) if neighbour else -1
    if fd < 0:
        return False
    cdef bint is_refused = connect(fd, &neighbour.address, neighbour.size) and errno == ECONNREFUSED
    close(fd)
    return is_refused
