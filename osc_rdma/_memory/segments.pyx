"""The segments of this process's shareable memory. `lock` guards them, and the heap.

Each is a nameless file, so a limit on file size holds for each alone, and nothing outlives the job. A directory at the
start of the first tells neighbours which descriptor holds which addresses.
"""

cimport cython
from libc.errno cimport ENOSPC, errno
from libc.string cimport memset
from posix.fcntl cimport fcntl
from posix.mman cimport (
    MADV_REMOVE, MAP_FAILED, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, PROT_READ, PROT_WRITE, madvise, mmap, munmap,
)
from posix.unistd cimport close

from osc_rdma._memory cimport huge_pages
from osc_rdma._memory.files cimport HUGE_PAGE, Mapping, inode_of, map_file, new_file
from osc_rdma._system cimport mutex
from osc_rdma._system.atomics cimport fence_release, poke, release
from osc_rdma._system.linux cimport (
    F_DUPFD_CLOEXEC, FALLOC_FL_KEEP_SIZE, FALLOC_FL_PUNCH_HOLE, fallocate, fill_randomly, pthread_atfork, set_errno,
)

from osc_rdma._system.limits import refusal

cdef enum:
    MOST_LISTED = 16  # dedicated segments, beyond which a shared block gets no descriptor

cdef Directory *directory = NULL
cdef Own[MAX_SEGMENTS] owned
cdef i64 places = 0
cdef mutex.Mutex heap_lock


cdef void lock() noexcept nogil:
    """Its holder runs no Python code, and keeps the GIL if it has it."""
    mutex.lock(&heap_lock)


cdef void unlock() noexcept nogil:
    mutex.unlock(&heap_lock)


cdef void after_fork() noexcept nogil:
    """Make the child's view copy-on-write, so that nothing it does reaches the parent or its peers.

    A shared block stays shared: that is what a program asks for by `Allocate_shared`. The other segments keep
    their descriptors, through which snapshots.pyx reads.
    """
    global forked
    cdef Segment *segment
    cdef i64 index
    unlock()
    if forked or directory == NULL:
        return
    forked = True
    for index in range(places):
        segment = &owned[index].segment
        if segment.inode and segment.use == SHARED:
            close(segment.descriptor)
        elif segment.inode:
            map_privately(segment, <char *>segment.address, segment.size)


cdef void map_privately(const Segment *segment, char *start, i64 size) noexcept nogil:
    """A part of the segment, in a forked child. Where a limit on private memory forbids that, it can only be read."""
    cdef i64 offset = <i64>start - segment.address
    cdef int flags = MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE
    if mmap(start, size, PROT_READ | PROT_WRITE, flags, segment.descriptor, offset) == MAP_FAILED:
        mmap(start, size, PROT_READ, flags, segment.descriptor, offset)


pthread_atfork(lock, unlock, after_fork)


cdef Own *find(i64 address) noexcept nogil:
    cdef i64 index
    for index in range(places):
        if 0 <= address - owned[index].segment.address < owned[index].segment.size:
            return &owned[index]
    return NULL


cdef i64 free_place() noexcept nogil:
    cdef i64 index = 0
    while index < MAX_SEGMENTS and owned[index].segment.inode:
        index += 1
    return index


cdef void publish(int fd, char *start, i64 size, Use use) noexcept nogil:
    """There must be a free place."""
    global directory, places, dedicated
    cdef i64 index = free_place()
    owned[index].segment = Segment(0, <i64>start, size, fd, use)
    if directory == NULL:
        directory = <Directory *>start
    directory.segments[index] = owned[index].segment
    owned[index].segment.inode = inode_of(fd)
    release(&directory.segments[index].inode, owned[index].segment.inode)
    places = max(places, index + 1)
    release(&directory.count, places)
    dedicated += use != POOL


cdef void withdraw(Own *own) noexcept nogil:
    global dedicated
    if not forked:
        poke(&directory.segments[own - owned].inode, 0)
        fence_release()  # pairs with the fence in `PeerHeap.find`: who sees the next user's fields sees this too
        close(own.segment.descriptor)
    memset(own, 0, sizeof(Own))
    dedicated -= 1


cdef char *first_pool() noexcept nogil:
    """The segment that has the directory. On failure return null, with errno set."""
    cdef i64 nonce
    if directory == NULL and fill_randomly(&nonce, sizeof(nonce)) and add(FIRST_SEGMENT, POOL):
        directory.nonce = nonce
    return <char *>directory


cdef char *add(i64 size, Use use) noexcept nogil:
    """A segment of `size` bytes, which are whole pages, after `first_pool`. On failure return null, with errno set."""
    set_errno(ENOSPC)
    cdef int fd = new_file(size) if free_place() < MAX_SEGMENTS else -1
    if fd < 0:
        return NULL
    cdef char *start = map_file(fd, 0, size, HUGE_PAGE)  # as in every peer, which so keeps the owner's alignments
    if start:
        publish(fd, start, size, use)
    else:
        close(fd)
    return start


cdef void remove(char *start) noexcept nogil:
    """End a dedicated segment. Its pages go now, though a peer may still map them; or else with their last view."""
    cdef Own *own = find(<i64>start)
    cdef i64 size = own.segment.size
    if not own.left_to_viewers:
        fallocate(own.segment.descriptor, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, size)
    withdraw(own)
    munmap(start, size)


cdef Segment segment_at(i64 address) noexcept nogil:
    """Of size zero if the address is private memory."""
    lock()
    cdef const Own *own = find(address)
    cdef Segment segment = own.segment if own else Segment(0, 0, 0, -1, POOL)
    unlock()
    return segment


cdef bint holds(i64 address, i64 size) noexcept nogil:
    cdef Segment segment = segment_at(address)
    return segment.size and address + size <= segment.address + segment.size


cdef void discard(char *start, i64 size, i64 written) noexcept nogil:
    """Make the range zeros, of which only the first `written` bytes may be anything else."""
    cdef const Own *own = find(<i64>start)
    cdef i64 offset = <i64>start - own.segment.address
    if own.keepers:
        memset(start, 0, written)
    # An MPI watches `madvise`, to drop the registrations that it has cached. Locked memory refuses that call.
    elif madvise(start, size, MADV_REMOVE):
        fallocate(own.segment.descriptor, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, size)


def keep_pages(i64 address, int change):
    """Count who needs the pages of this address's segment to stay: a network card would go on using discarded ones."""
    lock()
    cdef Own *own = find(address)
    if own:
        own.keepers += change
    unlock()


def leave_to_viewers(i64 address):
    """Let the kernel free this address's segment, once no process maps it. False if other memory shares it."""
    lock()
    cdef Own *own = find(address)
    cdef bint is_alone = own and own.segment.use != POOL
    if is_alone:
        own.left_to_viewers = True
    unlock()
    return is_alone


def identity():
    """A random number that names this process, its address, and the descriptor and inode of the directory's file."""
    lock()
    cdef char *pool = first_pool()
    unlock()
    if pool == NULL:
        raise refusal(errno, "make shareable memory")
    return directory.nonce, <i64>&directory.nonce, owned[0].segment.descriptor, owned[0].segment.inode


def segment_of(i64 address, i64 size):
    """The address and size of the segment that holds this range, or None if the range is private memory."""
    cdef Segment segment = segment_at(address)
    return (segment.address, segment.size) if holds(address, size) else None


@cython.final
cdef class SharedBlock(Mapping):
    """A file that several ranks map, as those of an `Allocate_shared` window do. It goes with its last mapping."""

    cdef bint listed, merges

    def __init__(self, int fd, i64 size, i64 alignment, bint merges):
        """One of the ranks `merges` its pages into huge ones."""
        Mapping.__init__(self, fd, size, max(alignment, <i64>HUGE_PAGE) if size >= HUGE_PAGE else alignment)
        # As a segment, it is shareable in other windows too. That takes a descriptor, so only a few are.
        lock()
        cdef int own_fd = -1
        if dedicated < MOST_LISTED and free_place() < MAX_SEGMENTS and first_pool():
            own_fd = fcntl(fd, F_DUPFD_CLOEXEC, 0)
        self.listed = own_fd >= 0
        if self.listed:
            publish(own_fd, <char *>self.address, self.size, SHARED)
        unlock()
        self.merges = merges and size >= HUGE_PAGE
        if self.merges:
            huge_pages.merge_when_full(<char *>self.address, self.size)

    def __dealloc__(self):
        if self.merges and not forked:
            huge_pages.forget(<char *>self.address, self.size)
        if self.listed:
            lock()
            withdraw(find(self.address))
            unlock()
