"""Lend this process's descriptors to neighbours that may not open them through /proc, as in another container.

A thread sleeps on a Unix socket, without the GIL. A request is one datagram: this process's secret, a descriptor and
its inode, and a socket for the answer. Anything else is dropped. The socket closes only with the process.
"""

from libc.errno cimport EINTR, errno
from libc.stdlib cimport atexit
from libc.string cimport memcpy, strdup
from posix.stat cimport fstat, struct_stat
from posix.unistd cimport close, unlink

from osc_rdma._system.atomics cimport i64
from osc_rdma._system.linux cimport pthread_atfork
from osc_rdma._system.threads cimport start_thread

from osc_rdma._system.limits import refusal

cdef extern from * nogil:
    """
    #include <string.h>
    #include <sys/socket.h>

    /* Control messages are laid out by macros. These two carry one descriptor. */
    typedef union { struct cmsghdr head; char room[CMSG_SPACE(sizeof(int))]; } osc_rights;

    static inline ssize_t osc_receive_with(int from, void *data, size_t size, int *fd) {
        osc_rights rights;
        struct iovec part = {data, size};
        struct msghdr message = {NULL, 0, &part, 1, &rights, CMSG_LEN(sizeof(int)), 0};
        ssize_t received = recvmsg(from, &message, MSG_CMSG_CLOEXEC);
        struct cmsghdr *head = received < 0 ? NULL : CMSG_FIRSTHDR(&message);
        *fd = -1;
        if (head && head->cmsg_type == SCM_RIGHTS && head->cmsg_len == CMSG_LEN(sizeof(int)))
            memcpy(fd, CMSG_DATA(head), sizeof(int));
        return received;
    }

    static inline void osc_send_descriptor(int to, int fd) {
        osc_rights rights = {{CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS}};
        struct iovec part = {"d", 1};
        struct msghdr message = {NULL, 0, &part, 1, &rights, sizeof rights, 0};
        memcpy(CMSG_DATA(CMSG_FIRSTHDR(&message)), &fd, sizeof(int));
        sendmsg(to, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
    }
    """
    ssize_t receive_with "osc_receive_with"(int socket, void *data, size_t size, int *fd)
    void send_descriptor "osc_send_descriptor"(int socket, int fd)


cdef struct Request:
    i64[2] secret
    i64 descriptor, inode


cdef i64[2] secret
cdef int[2] sockets     # an abstract one, and one with a path
cdef int count = 0      # of those
cdef char *path = NULL


cdef bint is_valid(const Request *request) noexcept nogil:
    cdef struct_stat status
    if (request.secret[0] ^ secret[0]) | (request.secret[1] ^ secret[1]):
        return False
    return fstat(<int>request.descriptor, &status) == 0 and <i64>status.st_ino == request.inode


cdef void *run(void *socket) noexcept nogil:
    cdef Request request
    cdef int answer
    cdef ssize_t size
    while (size := receive_with(<int><i64>socket, &request, sizeof(request), &answer)) >= 0 or errno == EINTR:
        if answer >= 0:
            if size == sizeof(request) and is_valid(&request):
                send_descriptor(answer, <int>request.descriptor)
            close(answer)
    return NULL


cdef void close_in_child() noexcept nogil:
    """A child that kept the sockets open would make its dead parent look alive."""
    global count, path
    path = NULL
    while count:
        count -= 1
        close(sockets[count])


cdef void remove_path() noexcept nogil:
    """After MPI has ended: until then neighbours may come."""
    if path:
        unlink(path)


def serve(int socket, bytes own_secret, bytes address):
    """Take over a datagram socket that is bound to `address`, unless this raises. There are two addresses."""
    global count, path
    assert count < 2
    if not count:
        memcpy(secret, <char *>own_secret, sizeof(secret))
    cdef int error = start_thread("osc_rdma lender", run, <void *><i64>socket)
    if error:
        raise refusal(error, "start a thread")
    sockets[count] = socket
    count += 1
    path = strdup(address) if address[0] else path


pthread_atfork(NULL, NULL, close_in_child)
atexit(remove_path)
