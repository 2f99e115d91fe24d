"""Nameless files in memory, and their mappings. The kernel frees such a file with its last descriptor and mapping.

The compiled functions fail as system calls do, with errno set.
"""

from libc.errno cimport EFBIG, EINTR, errno
from libc.stdint cimport INT64_MAX
from posix.mman cimport (
    MADV_DONTDUMP, MADV_DONTNEED, MAP_ANONYMOUS, MAP_FAILED, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED,
    PROT_NONE, PROT_READ, PROT_WRITE, madvise, mmap, mprotect, munmap,
)
from posix.resource cimport RLIMIT_FSIZE, getrlimit, rlim_t, rlimit
from posix.stat cimport fstat, struct_stat
from posix.unistd cimport _SC_PAGESIZE, close, ftruncate, sysconf

from osc_rdma._system.linux cimport fallocate, memfd_create, set_errno

from osc_rdma._system.limits import refusal

page = sysconf(_SC_PAGESIZE)


cdef i64 whole_pages(i64 size) noexcept nogil:
    return (size + page - 1) & -page


cdef i64 largest_file() noexcept nogil:
    cdef rlimit limit
    getrlimit(RLIMIT_FSIZE, &limit)
    return <i64>min(limit.rlim_cur, <rlim_t>INT64_MAX)


cdef inline bint may_grow_to(i64 size) noexcept nogil:
    """Asked first, because the kernel's own refusal comes with SIGXFSZ."""
    set_errno(EFBIG)
    return size <= largest_file()


cdef int new_file(i64 size) noexcept nogil:
    cdef int fd = memfd_create("osc_rdma") if may_grow_to(size) else -1
    if fd >= 0 and size and ftruncate(fd, size):
        close(fd)
        return -1
    return fd


cdef bint extend(int fd, i64 offset, i64 size) noexcept nogil:
    """Give a range of the file its pages. In steps, because on older kernels a signal undoes a whole call."""
    cdef i64 step
    if not may_grow_to(offset + size):
        return False
    while size > 0:
        step = min(size, <i64>HUGE_PAGE)
        if fallocate(fd, 0, offset, step) == 0:
            offset += step
            size -= step
        elif errno != EINTR:
            return False
    return True


cdef i64 inode_of(int fd) noexcept nogil:
    cdef struct_stat status
    return 0 if fstat(fd, &status) else status.st_ino


cdef char *map_file(int fd, i64 offset, i64 size, i64 alignment) noexcept nogil:
    """`size` is whole pages."""
    cdef i64 slack = alignment if alignment > page else 0
    cdef char *room = NULL
    if slack:
        room = <char *>mmap(NULL, size + slack, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
        if room == <char *>MAP_FAILED:
            return NULL
    cdef i64 skipped = -<i64>room & (alignment - 1)
    cdef int flags = MAP_SHARED | (MAP_FIXED if slack else 0)
    cdef char *start = <char *>mmap(room + skipped, size, PROT_READ | PROT_WRITE, flags, fd, offset)
    if start == <char *>MAP_FAILED:
        if slack:
            munmap(room, size + slack)
        return NULL
    if skipped:
        munmap(room, skipped)
    if slack:
        munmap(start + size, slack - skipped)
    madvise(start, size, MADV_DONTDUMP)  # a core dump would fill every hole
    return start


def create():
    """The descriptor and the inode of a new, empty file."""
    cdef int fd = new_file(0)
    if fd < 0:
        raise refusal(errno, "make shared memory")
    return fd, inode_of(fd)


def resize(int fd, i64 size):
    if not may_grow_to(size) or ftruncate(fd, size):
        raise refusal(errno, f"make {size} bytes of shared memory")


def reserve(int fd, i64 offset, i64 size):
    cdef bint is_taken
    with nogil:
        is_taken = extend(fd, offset, size)
    if not is_taken:
        raise refusal(errno, f"take {size} bytes of shared memory")


cdef class Mapping:
    """Part of a file, mapped until the last reference goes. An MPI watches `munmap`, and drops its registrations."""

    def __init__(self, int fd, i64 size, i64 alignment=1, i64 offset=0):
        self.size = whole_pages(size)
        self.address = <i64>map_file(fd, offset, self.size, alignment)
        if not self.address:
            raise refusal(errno, f"map {size} bytes of shared memory")

    def make_private(self, int fd, i64 offset=0):
        """Map the file again, copy-on-write. It is read-only until `allow_writes`."""
        cdef void *start = <void *>self.address
        madvise(start, self.size, MADV_DONTNEED)  # an MPI watches this call too
        if mmap(start, self.size, PROT_READ, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, fd, offset) == MAP_FAILED:
            raise refusal(errno, f"map {self.size} bytes of shared memory")
        madvise(start, self.size, MADV_DONTDUMP)

    def allow_writes(self):
        """A limit on private memory may refuse, since it counts every page that might be written."""
        if mprotect(<void *>self.address, self.size, PROT_READ | PROT_WRITE):
            raise refusal(errno, "make shared memory copy-on-write")

    def forbid_writes(self):
        if mprotect(<void *>self.address, self.size, PROT_READ):
            raise refusal(errno, "protect shared memory")

    def __dealloc__(self):
        if self.address:
            munmap(<void *>self.address, self.size)
