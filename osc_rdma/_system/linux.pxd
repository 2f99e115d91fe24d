# The Linux calls that Cython's own `posix` package lacks.

from libc.stdint cimport uint32_t, uint64_t
from posix.time cimport timespec
from posix.types cimport off_t, pid_t
from posix.uio cimport iovec

cdef extern from "<fcntl.h>" nogil:
    enum: FALLOC_FL_KEEP_SIZE, FALLOC_FL_PUNCH_HOLE
    enum: F_SETPIPE_SZ, SPLICE_F_NONBLOCK, SPLICE_F_MORE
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
    enum: MFD_CLOEXEC, MADV_POPULATE_WRITE, MADV_COLLAPSE
    int memfd_create(const char *name, unsigned flags)

cdef extern from "<sys/uio.h>" nogil:
    ssize_t process_vm_readv(pid_t, const iovec *, unsigned long, const iovec *, unsigned long, unsigned long)
    ssize_t process_vm_writev(pid_t, const iovec *, unsigned long, const iovec *, unsigned long, unsigned long)

cdef extern from "<sys/random.h>" nogil:
    ssize_t getrandom(void *buffer, size_t size, unsigned flags)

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
    enum: SOL_TCP, TCP_CONGESTION, TCP_QUICKACK
    int getsockopt(int fd, int level, int option, void *value, unsigned *size)
    int setsockopt(int fd, int level, int option, const void *value, unsigned size)

cdef extern from "<sched.h>" nogil:
    ctypedef struct cpu_set_t:
        pass
    int sched_yield()
    int sched_getcpu()
    int sched_getaffinity(pid_t thread, size_t size, cpu_set_t *cpus)
    int sched_setaffinity(pid_t thread, size_t size, const cpu_set_t *cpus)
    int CPU_COUNT(const cpu_set_t *cpus)
    void CPU_CLR(int cpu, cpu_set_t *cpus)

cdef extern from "<pthread.h>" nogil:
    int pthread_atfork(void (*prepare)() noexcept nogil, void (*parent)() noexcept nogil,
                       void (*child)() noexcept nogil)

cdef extern from * nogil:
    """
    #include <errno.h>
    #include <signal.h>
    #include <sys/syscall.h>
    #include <unistd.h>

    static inline void osc_set_errno(int error) { errno = error; }

    static inline void osc_block_signals(void) {
        sigset_t all;
        sigfillset(&all);
        sigdelset(&all, SIGSEGV);  /* blocking those that a fault raises is undefined */
        sigdelset(&all, SIGBUS);
        sigdelset(&all, SIGFPE);
        sigdelset(&all, SIGILL);
        pthread_sigmask(SIG_BLOCK, &all, NULL);
    }

    static inline int osc_ignores_sigpipe(void) {
        struct sigaction action;
        return sigaction(SIGPIPE, NULL, &action) == 0 && action.sa_handler == SIG_IGN;
    }

    static inline long osc_schedule(int nice, uint64_t slice) {
        struct { uint32_t size, policy; uint64_t flags; int32_t nice; uint32_t priority; uint64_t runtime, rest[2]; }
            attributes = {sizeof attributes, 0, 0, nice, 0, slice, {0, 0}};
        return syscall(SYS_sched_setattr, 0, &attributes, 0);
    }
    """
    void set_errno "osc_set_errno"(int error)
    void block_signals "osc_block_signals"()
    bint ignores_sigpipe "osc_ignores_sigpipe"()
    long schedule "osc_schedule"(int nice, uint64_t slice_nanoseconds)
