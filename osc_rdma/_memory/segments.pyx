"""The one nameless file behind this process's shareable memory, and the mappings of other processes' files.

The file grows by segments that double in size, so there are few of them. A segment is never unmapped, here or in a
peer: pages go back to the system by punching holes. Peers open the file through /proc, so nothing outlives the job.
"""

import os

cimport cython
from libc.errno cimport EINTR, ENOMEM, errno
from libc.string cimport memset
from posix.mman cimport (
    MADV_DONTDUMP, MADV_REMOVE, MAP_ANONYMOUS, MAP_FAILED, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED, PROT_NONE,
    PROT_READ, PROT_WRITE, madvise, mmap, mprotect, munmap,
)
from posix.unistd cimport close, ftruncate

from osc_rdma._system.atomics cimport acquire, release
from osc_rdma._system.linux cimport (
    FALLOC_FL_KEEP_SIZE, FALLOC_FL_PUNCH_HOLE, MFD_CLOEXEC, fallocate, getrandom, memfd_create, pthread_atfork,
    set_errno,
)

cdef enum:
    FIRST_SEGMENT = 33554432

cdef int descriptor = -1
cdef Directory *directory = NULL
cdef i64 file_size = HUGE_PAGE
cdef i64 mapped_count = 0  # `directory.count`, but private: the parent may add segments while a child starts
cdef bint forked = False
cdef i64[MAX_SEGMENTS] keepers


cdef char *map_aligned(int fd, i64 offset, i64 size) noexcept nogil:
    """Map at a multiple of the huge page size, which keeps every alignment that the owner chose."""
    cdef char *room = <char *>mmap(NULL, size + HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
    if room == <char *>MAP_FAILED:
        return NULL
    cdef i64 skipped = -<i64>room & (HUGE_PAGE - 1)
    if mmap(room + skipped, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, offset) == MAP_FAILED:
        munmap(room, size + HUGE_PAGE)
        return NULL
    if skipped:
        munmap(room, skipped)
    munmap(room + skipped + size, HUGE_PAGE - skipped)
    madvise(room + skipped, size, MADV_DONTDUMP)  # a core dump would fill every hole
    return room + skipped


cdef void after_fork() noexcept nogil:
    """Make the child's view copy-on-write, so that nothing it does reaches the parent or its peers."""
    global forked
    cdef Segment *segment
    cdef i64 index
    if forked:
        return
    forked = True
    for index in range(mapped_count):
        segment = &directory.segments[index]
        if mmap(<void *>segment.address, segment.size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE,
                descriptor, segment.offset) == MAP_FAILED:  # a limit on private memory
            mprotect(<void *>segment.address, segment.size, PROT_READ)
    close(descriptor)


cdef const bint *forked_flag() noexcept nogil:
    """True in a forked child."""
    return &forked


cdef bint fill(i64 offset, i64 size) noexcept nogil:
    """In steps, because on older kernels a signal undoes a whole call."""
    cdef i64 step
    while size > 0:
        step = min(size, <i64>HUGE_PAGE)
        if fallocate(descriptor, 0, offset, step) == 0:
            offset, size = offset + step, size - step
        elif errno != EINTR:
            return False
    return True


cdef bint create() noexcept nogil:
    global descriptor, directory
    if directory:
        return True
    descriptor = memfd_create("osc_rdma", MFD_CLOEXEC)
    if descriptor < 0:
        return False
    if ftruncate(descriptor, HUGE_PAGE) == 0 and fill(0, sizeof(Directory)):
        directory = <Directory *>map_aligned(descriptor, 0, HUGE_PAGE)
    if directory == NULL:
        close(descriptor)
        return False
    getrandom(&directory.nonce, sizeof(i64), 0)
    pthread_atfork(NULL, NULL, after_fork)
    return True


cdef char *grow(i64 least, i64 *size) noexcept nogil:
    """Add a segment of `least` bytes or more. On failure return null, with errno set."""
    global file_size, mapped_count
    cdef char *start = NULL
    if not create():
        return NULL
    least = (least + HUGE_PAGE - 1) & -<i64>HUGE_PAGE
    size[0] = max(least, file_size - HUGE_PAGE, <i64>FIRST_SEGMENT)
    set_errno(ENOMEM)
    while mapped_count < MAX_SEGMENTS:
        if ftruncate(descriptor, file_size + size[0]) == 0:
            start = map_aligned(descriptor, file_size, size[0])
        if start or size[0] == least:
            break
        size[0] = least  # a limit on address space or file size may still allow this much
    if start:
        directory.segments[mapped_count] = Segment(<i64>start, size[0], file_size)
        mapped_count += 1
        release(&directory.count, mapped_count)
        file_size += size[0]
    return start


cdef inline i64 find(const Directory *within, i64 count, i64 address) noexcept nogil:
    while count:
        count -= 1
        if within.segments[count].address <= address < within.segments[count].address + within.segments[count].size:
            return count
    return -1


cdef bint holds(i64 address, i64 size) noexcept nogil:
    cdef i64 index = find(directory, mapped_count, address)
    return index >= 0 and address + size <= directory.segments[index].address + directory.segments[index].size


cdef inline i64 file_offset(char *start) noexcept nogil:
    cdef Segment *segment = &directory.segments[find(directory, mapped_count, <i64>start)]
    return segment.offset + <i64>start - segment.address


cdef bint reserve(char *start, i64 size) noexcept nogil:
    return fill(file_offset(start), size)


cdef void discard(char *start, i64 size, i64 written) noexcept nogil:
    """Make the range zeros, of which only the first `written` bytes may be anything else."""
    if keepers[find(directory, mapped_count, <i64>start)]:
        memset(start, 0, written)
    # An MPI watches `madvise`, to drop the registrations that it has cached. Locked memory refuses that call.
    elif madvise(start, size, MADV_REMOVE):
        fallocate(descriptor, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, file_offset(start), size)


def keep_pages(i64 address, int change):
    """Count who needs the pages of this address's segment to stay: a network card would go on using discarded ones."""
    cdef i64 index = find(directory, mapped_count, address)
    if index >= 0:
        keepers[index] += change


def identity():
    """The descriptor and the nonce by which peers open this process's file."""
    if not create():
        raise OSError(errno, f"cannot make shareable memory: {os.strerror(errno)}")
    return descriptor, directory.nonce


def nonce_address():
    return <i64>&directory.nonce


def segment_of(i64 address, i64 size):
    """The address and size of the segment that holds this range, or None if the range is private memory."""
    if not holds(address, size):
        return None
    cdef Segment *segment = &directory.segments[find(directory, mapped_count, address)]
    return segment.address, segment.size


@cython.final
cdef class PeerHeap:
    """Another process's shareable memory. Each segment is mapped when it is first needed."""

    def __init__(self, int pid, int fd, i64 nonce):
        self.path, self.nonce = f"/proc/{pid}/fd/{fd}", nonce

    def open(self):
        """Open the file, and check that it is the one meant: the process id may be another namespace's."""
        if not os.readlink(self.path).startswith("/memfd:osc_rdma"):
            raise ProcessLookupError(f"{self.path} belongs to another process")
        fd = os.open(self.path, os.O_RDWR | os.O_CLOEXEC)
        if int.from_bytes(os.pread(fd, 8, 0), "little", signed=True) != self.nonce:
            os.close(fd)
            raise ProcessLookupError(f"{self.path} belongs to another process")
        return fd

    cdef i64 map(self, i64 offset, i64 size) except 0:
        cdef int fd = self.open()
        cdef char *start = map_aligned(fd, offset, size)
        cdef int error = errno
        close(fd)
        if start == NULL:
            raise OSError(error, f"cannot map {size} bytes of a peer's memory: {os.strerror(error)}")
        return <i64>start

    cpdef i64 shift(self, i64 address) except? -1:
        """What to add to this address of the peer's, to get the address of the same byte here."""
        if self.directory == NULL:
            self.directory = <Directory *>self.map(0, HUGE_PAGE)
        cdef i64 index = find(self.directory, acquire(&self.directory.count), address)
        if index < 0:
            raise ValueError(f"address {address:#x} is not in the peer's shareable memory")
        cdef const Segment *segment = &self.directory.segments[index]
        cdef i64 start = self.mappings[index]
        if not start:
            start = self.map(segment.offset, segment.size)
            if self.mappings[index]:  # another thread was quicker
                munmap(<void *>start, segment.size)
                start = self.mappings[index]
            self.mappings[index] = start
        return start - segment.address
