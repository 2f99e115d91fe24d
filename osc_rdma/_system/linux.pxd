# The Linux calls that Cython's own `posix` package lacks.
#
# The package builds against glibc 2.17, so newer calls are made by number. It runs on Linux 4.18, so whatever is newer
# than that must be optional: tests/jobs/system/old_kernel.py refuses it.

from libc.stdint cimport uint32_t, uint64_t
from posix.time cimport timespec
from posix.types cimport off_t, pid_t
from posix.uio cimport iovec

cdef extern from "<linux/falloc.h>" nogil:
    enum: FALLOC_FL_KEEP_SIZE, FALLOC_FL_PUNCH_HOLE

cdef extern from "<fcntl.h>" nogil:
    enum: F_DUPFD_CLOEXEC, F_SETPIPE_SZ, SPLICE_F_NONBLOCK, SPLICE_F_MORE
    ssize_t vmsplice(int pipe, const iovec *parts, unsigned long count, unsigned flags)
    ssize_t splice(int source, void *source_offset, int to, void *to_offset, size_t size, unsigned flags)
    int pipe2(int *ends, int flags)
    int fallocate(int fd, int mode, off_t offset, off_t length)

cdef extern from "<sys/mman.h>" nogil:
    """
    #ifndef MADV_POPULATE_WRITE
    #define MADV_POPULATE_WRITE 23
    #endif
    #ifndef MADV_COLLAPSE
    #define MADV_COLLAPSE 25
    #endif
    """
    enum: MADV_POPULATE_WRITE  # Linux 5.14
    enum: MADV_COLLAPSE        # Linux 6.1

cdef extern from "<unistd.h>" nogil:
    enum: _SC_AVPHYS_PAGES

cdef extern from "<sys/uio.h>" nogil:
    ssize_t process_vm_readv(pid_t, const iovec *, unsigned long, const iovec *, unsigned long, unsigned long)
    ssize_t process_vm_writev(pid_t, const iovec *, unsigned long, const iovec *, unsigned long, unsigned long)

cdef extern from "<poll.h>" nogil:
    enum: POLLIN, POLLOUT
    struct pollfd:
        int fd
        short events
        short revents
    int ppoll(pollfd *fds, unsigned long count, const timespec *limit, const void *mask)

cdef extern from "<sys/epoll.h>" nogil:
    enum: EPOLLIN, EPOLLOUT, EPOLL_CTL_ADD, EPOLL_CTL_MOD, EPOLL_CTL_DEL, EPOLL_CLOEXEC
    union epoll_data:
        void *ptr
    struct epoll_event:
        uint32_t events
        epoll_data data
    int epoll_create1(int flags)
    int epoll_ctl(int epoll, int action, int fd, epoll_event *event)
    int epoll_wait(int epoll, epoll_event *events, int count, int milliseconds)

cdef extern from "<sys/socket.h>" nogil:
    enum: MSG_DONTWAIT, MSG_MORE, MSG_NOSIGNAL, MSG_PEEK, MSG_TRUNC, SOCK_NONBLOCK, SOCK_CLOEXEC
    struct msghdr:
        iovec *msg_iov
        size_t msg_iovlen
    int accept4(int fd, void *address, void *length, int flags)
    ssize_t recv(int fd, void *buffer, size_t size, int flags)
    ssize_t send(int fd, const void *buffer, size_t size, int flags)
    ssize_t sendmsg(int fd, const msghdr *message, int flags)

cdef extern from "<netinet/tcp.h>" nogil:
    enum: SOL_TCP, TCP_QUICKACK
    int setsockopt(int fd, int level, int option, const void *value, unsigned size)

cdef extern from "<sched.h>" nogil:
    ctypedef struct cpu_set_t:
        pass
    int sched_yield()
    int sched_getcpu()
    int sched_setaffinity(pid_t thread, size_t size, const cpu_set_t *cpus)
    int CPU_COUNT(const cpu_set_t *cpus)
    void CPU_SET(int cpu, cpu_set_t *cpus)
    void CPU_CLR(int cpu, cpu_set_t *cpus)

cdef extern from "<pthread.h>" nogil:
    int pthread_atfork(void (*prepare)() noexcept nogil, void (*parent)() noexcept nogil,
                       void (*child)() noexcept nogil)

cdef extern from * nogil:
    """
    #include <errno.h>
    #include <signal.h>

    static inline void osc_set_errno(int error) { errno = error; }

    static inline int osc_ignores_sigpipe(void) {
        struct sigaction action;
        return sigaction(SIGPIPE, NULL, &action) == 0 && action.sa_handler == SIG_IGN;
    }
    """
    void set_errno "osc_set_errno"(int error)
    bint ignores_sigpipe "osc_ignores_sigpipe"()

cdef extern from * nogil:
    """
    #include <stdint.h>
    #include <sys/syscall.h>
    #include <unistd.h>

    /* Headers as old as glibc 2.17 may lack even the numbers. */
    #if defined(__x86_64__)
    enum { OSC_SCHED_SETATTR = 314, OSC_GETRANDOM = 318, OSC_MEMFD_CREATE = 319 };
    #elif defined(__aarch64__)
    enum { OSC_SCHED_SETATTR = 274, OSC_GETRANDOM = 278, OSC_MEMFD_CREATE = 279 };
    #else
    enum { OSC_SCHED_SETATTR = SYS_sched_setattr, OSC_GETRANDOM = SYS_getrandom, OSC_MEMFD_CREATE = SYS_memfd_create };
    #endif

    static inline int osc_memfd_create(const char *name) {
        const unsigned close_on_exec = 1;
        return (int)syscall(OSC_MEMFD_CREATE, name, close_on_exec);
    }

    static inline int osc_fill_randomly(void *buffer, size_t size) {
        return syscall(OSC_GETRANDOM, buffer, size, 0) == (long)size;
    }

    static inline long osc_schedule(int nice, uint64_t slice) {
        struct { uint32_t size, policy; uint64_t flags; int32_t nice; uint32_t priority; uint64_t runtime, rest[2]; }
            attributes = {sizeof attributes, 0, 0, nice, 0, slice, {0, 0}};
        return syscall(OSC_SCHED_SETATTR, 0, &attributes, 0);
    }
    """
    int memfd_create "osc_memfd_create"(const char *name)
    bint fill_randomly "osc_fill_randomly"(void *buffer, size_t size)  # up to 256 bytes; false with errno set
    long schedule "osc_schedule"(int nice, uint64_t slice_nanoseconds)  # Linux before 6.12 ignores the slice
