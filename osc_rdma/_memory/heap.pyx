"""The allocator of shareable memory. `segments.lock` is its lock.

A large block is a segment of its own, of its exact size. The others are cut from pools in powers of two, so they never
need to be split or joined; only touched pages cost memory. Small requests share a block, a slab of equal cells. A freed
block stays warm (keeps its pages) within a budget, because faulting shared pages in costs far more than using them.

A *private* block stands in for ordinary memory of the program, so a forked child gets a snapshot of it.
"""

import os

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from libc cimport stdlib
from libc.errno cimport EINVAL, errno
from libc.string cimport memset
from posix.mman cimport mincore
from posix.unistd cimport sysconf

from osc_rdma._memory cimport huge_pages, segments, snapshots
from osc_rdma._memory.files cimport HUGE_PAGE, extend, largest_file, page, whole_pages
from osc_rdma._memory.segments cimport DEDICATED, DIRECTORY_ROOM, FIRST_SEGMENT, POOL
from osc_rdma._system.linux cimport _SC_AVPHYS_PAGES, set_errno

from osc_rdma._system import limits

cdef extern from * nogil:
    int leading_zeros "__builtin_clzll"(unsigned long long value)

cdef enum:
    OWN_SEGMENT = 0  # in place of an order
    SMALLEST_ORDER = 16
    SLAB_ORDER = 18
    ORDERS = 47
    LARGEST_CELL = 32768
    CLASSES = 64  # sizes of cell. Private cells have as many classes again.
    TAKEN = 2 * CLASSES  # in place of a class: all other blocks
    ALWAYS_WARM = 33554432
    LARGE = 4194304


cdef struct Block:
    char *start
    int order
    i64 capacity
    bint is_private
    bint returns    # its pages go back to the system as soon as it is freed
    bint lazy       # handed out without its pages
    i64 dirty       # bytes from the start that may have pages
    i64 size        # bytes in use, or the size of a cell
    i64 freed       # when, to find the oldest warm block
    Block *next
    Block *previous
    int cell_class  # negative unless this is a slab
    i64 cells       # in use
    char *free_cell
    char *fresh_cell


cdef struct Tag:
    # Precedes each allocation.
    Block *block
    i64 size


cdef (Block *)[ORDERS] cold
cdef (Block *)[ORDERS] warm    # circular, newest first
cdef (Block *)[TAKEN + 1] in_use  # circular; by class, the slabs with a free cell
cdef char *unused = NULL
cdef char *segment_end = NULL
cdef i64 pooled_bytes = 0, live_bytes = 0, warm_bytes = 0, clock = 0, private_blocks = 0
cdef i64 physical = limits.PHYSICAL
cdef i64 spare = limits.tightest()[0] // 16  # the most that may be taken without being asked for


cdef inline Tag *tag_of(char *memory) noexcept:
    return <Tag *>memory - 1


cdef inline void link(Block **ring, Block *block) noexcept:
    block.next = ring[0] if ring[0] else block
    block.previous = ring[0].previous if ring[0] else block
    block.next.previous = block
    block.previous.next = block
    ring[0] = block


cdef inline void unlink(Block **ring, Block *block) noexcept:
    block.previous.next = block.next
    block.next.previous = block.previous
    if ring[0] == block:
        ring[0] = NULL if block.next == block else block.next


cdef inline void move(Block *block, int source, int to) noexcept:
    unlink(&in_use[source], block)
    link(&in_use[to], block)


cdef void visit_blocks(snapshots.Visit visit) noexcept nogil:
    """Oldest first, which is mostly by rising address."""
    cdef int ring
    for ring in range(TAKEN + 1):
        block = in_use[ring]
        while block:
            block = block.previous
            visit(block.start, block.size if block.cell_class < 0 else block.dirty, block.capacity, block.is_private)
            if block == in_use[ring]:
                break


snapshots.take_at_fork(visit_blocks, &private_blocks, spare)


cdef inline void set_private(Block *block, bint is_private) noexcept:
    global private_blocks
    private_blocks += <int>is_private - <int>block.is_private
    block.is_private = is_private


cdef Block *new_block(char *start, int order, i64 capacity) noexcept:
    cdef Block *block = <Block *>stdlib.calloc(1, sizeof(Block))
    if block:
        block.start, block.order, block.capacity = start, order, capacity
    return block


cdef char *add_segment(i64 least, i64 *size, segments.Use use) noexcept:
    """One of `size` bytes; or of `least`, if a limit on address space or file size allows no more."""
    size[0] = whole_pages(max(least, min(size[0], largest_file() - page)))
    cdef char *start = segments.add(size[0], use)
    if start == NULL:
        while cool_oldest():  # warm blocks may hold the address space
            pass
        size[0] = whole_pages(least)
        start = segments.add(size[0], use)
    return start


cdef Block *carve(int order) noexcept:
    global unused, segment_end, pooled_bytes
    cdef i64 size = <i64>1 << order
    if unused == NULL:
        unused = segments.first_pool() + DIRECTORY_ROOM
        segment_end = segments.first_pool() + FIRST_SEGMENT
        pooled_bytes = FIRST_SEGMENT
    cdef char *start = unused + (-<i64>unused & (min(size, <i64>HUGE_PAGE) - 1))
    if size <= segment_end - start:
        unused = start + size
        return new_block(start, order, size)
    cdef i64 added = pooled_bytes
    start = add_segment(size, &added, POOL)
    if start == NULL:
        return NULL
    pooled_bytes += added
    if added - size > segment_end - unused:
        unused, segment_end = start + size, start + added
    return new_block(start, order, size)


cdef Block *hand_out(Block *block, i64 size) noexcept:
    global live_bytes
    if block:
        block.size, block.cell_class = size, -1
        block.lazy = block.returns = False
        live_bytes += size
        link(&in_use[<int>TAKEN], block)
    return block


cdef Block *take_warm(Block *block) noexcept:
    global warm_bytes
    unlink(&warm[block.order], block)
    warm_bytes -= block.dirty
    return block


cdef Block *take(int order, i64 size) noexcept:
    cdef Block *block = cold[order]
    if warm[order]:
        return hand_out(take_warm(warm[order]), size)
    if block:
        unlink(&cold[order], block)
    return hand_out(block if block else carve(order), size)


cdef Block *warm_segment_for(i64 size) noexcept:
    cdef Block *block = warm[<int>OWN_SEGMENT]
    while block and not size <= block.capacity <= 2 * size:
        block = NULL if block.next == warm[<int>OWN_SEGMENT] else block.next
    return block


cdef bint deserves_segment(i64 size, Contents contents) noexcept:
    """Each takes a descriptor, and a region of the MPI beneath if it is attached. So the more there are, the larger."""
    cdef i64 surplus = segments.dedicated - (48 if contents == WINDOW else 8)
    return size >> min(max(surplus // 2, 0), 62) >= LARGE


cdef Block *take_any(i64 size, Contents contents) noexcept:
    cdef Block *block = warm_segment_for(size) if size >= LARGE and contents != WINDOW else NULL
    if block:
        return hand_out(take_warm(block), size)
    if not deserves_segment(size, contents):
        return take(max(64 - leading_zeros(size - 1), <int>SMALLEST_ORDER), size)
    cdef i64 capacity = size if contents == WINDOW else size + size // 4  # room for `resize`
    cdef char *start = add_segment(size, &capacity, DEDICATED)
    return hand_out(new_block(start, OWN_SEGMENT, capacity), size) if start else NULL


cdef void cool(Block *block) noexcept:
    if block.order == OWN_SEGMENT:
        segments.remove(block.start)
        stdlib.free(block)
        return
    segments.discard(block.start, block.capacity, block.dirty)
    block.dirty = 0
    link(&cold[block.order], block)


cdef bint cool_oldest() noexcept:
    """False if no block is warm."""
    cdef Block *oldest = NULL
    cdef int order
    for order in range(ORDERS):
        if warm[order] and (oldest == NULL or warm[order].previous.freed < oldest.freed):
            oldest = warm[order].previous
    if oldest:
        cool(take_warm(oldest))
    return oldest != NULL


cdef bint is_resident(Block *block) noexcept:
    cdef unsigned char present = 0
    cdef i64 sample
    for sample in range(1, 16, 2):
        if mincore(block.start + (block.dirty // 16 * sample & -page), page, &present) or not present & 1:
            return False
    return True


cdef bint may_stay_warm(Block *block) noexcept:
    if block.returns or (block.order == OWN_SEGMENT and segments.find(<i64>block.start).left_to_viewers):
        return False
    return not block.lazy or is_resident(block)  # or zeroing it for the next user would fill its holes


cdef void give_back(Block *block, i64 size) noexcept:
    global live_bytes, warm_bytes, clock
    live_bytes -= size
    unlink(&in_use[<int>TAKEN], block)
    set_private(block, False)
    if block.returns:
        huge_pages.forget(block.start, block.capacity)
    if may_stay_warm(block):
        clock += 1
        block.freed = clock
        warm_bytes += block.dirty
        link(&warm[block.order], block)
    else:
        cool(block)
    while warm_bytes > min(ALWAYS_WARM + 2 * live_bytes, spare):
        cool_oldest()


cdef char *allocate_block(i64 size, i64 alignment, Contents contents, bint is_private) noexcept:
    set_errno(EINVAL)
    if size >> (ORDERS - 3) or alignment >> (ORDERS - 3):
        return NULL
    cdef i64 used = max(size, 1) + alignment  # even an empty one lies within its segment, where `free` looks
    cdef Block *block = take_any(used, contents)
    if block == NULL:
        return NULL
    set_private(block, is_private)
    cdef char *memory = block.start + sizeof(Tag)
    memory += -<i64>memory & (alignment - 1)
    if contents == ANY:
        block.lazy = used > block.dirty + 2 * HUGE_PAGE
        if block.lazy and live_bytes < spare and sysconf(_SC_AVPHYS_PAGES) * page > physical // 4:
            huge_pages.fill(block.start + block.dirty, used - block.dirty)
            block.lazy = False
    else:
        block.lazy = block.dirty < used and used > HUGE_PAGE // 8
        memset(memory, 0, max(min(size, block.start + block.dirty - memory), 0))
    if contents == WINDOW and used >= LARGE:
        block.returns = True
        huge_pages.merge_when_full(block.start, used)
    block.dirty = max(block.dirty, used)
    tag_of(memory)[0] = Tag(block, size)
    return memory


cdef inline int class_of(i64 size, i64 *cell) noexcept:
    """Cells are multiples of 64 bytes up to 512, and then come in four sizes for each doubling."""
    cdef int step = max(61 - leading_zeros((size - 1) | 256), 6)
    cdef i64 steps = ((size - 1) >> step) + 1
    cell[0] = steps << step
    return <int>steps + 4 * (step - 6)


cdef Block *new_slab(int cell_class, i64 cell) noexcept:
    cdef Block *slab = take(SLAB_ORDER, 1 << SLAB_ORDER)
    if slab == NULL:
        return NULL
    slab.dirty = 1 << SLAB_ORDER
    slab.size, slab.cell_class, slab.cells = cell, cell_class, 0
    slab.free_cell, slab.fresh_cell = NULL, slab.start + 64
    set_private(slab, cell_class >= CLASSES)
    move(slab, TAKEN, cell_class)
    return slab


cdef inline bint is_full(Block *slab) noexcept:
    return slab.free_cell == NULL and slab.fresh_cell + slab.size > slab.start + (1 << SLAB_ORDER)


cdef char *allocate(i64 size, i64 alignment, Contents contents, bint is_private) noexcept:
    """`alignment` is a power of two, 64 at least. On failure return null, with errno set."""
    cdef char *memory
    segments.lock()
    if unused == NULL and segments.first_pool() == NULL:
        memory = NULL
    elif size <= LARGEST_CELL - <i64>sizeof(Tag) and alignment <= 64:
        memory = allocate_cell(size, contents, is_private)
    else:
        memory = allocate_block(size, alignment, contents, is_private)
    segments.unlock()
    return memory


cdef inline char *allocate_cell(i64 size, Contents contents, bint is_private) noexcept:
    cdef i64 cell
    cdef char *memory
    cdef int cell_class = class_of(size + sizeof(Tag), &cell) + (CLASSES if is_private else 0)
    cdef Block *slab = in_use[cell_class] if in_use[cell_class] else new_slab(cell_class, cell)
    if slab == NULL:
        return NULL
    if slab.free_cell:
        memory = slab.free_cell
        slab.free_cell = (<char **>memory)[0]
    else:
        memory = slab.fresh_cell
        slab.fresh_cell += cell
    slab.cells += 1
    if is_full(slab):
        move(slab, cell_class, TAKEN)
    tag_of(memory)[0] = Tag(slab, size)
    if contents != ANY:
        memset(memory, 0, size)
    return memory


cdef bint free(char *memory) noexcept:
    """False if the memory is another allocator's."""
    segments.lock()
    cdef bint is_shareable = segments.find(<i64>memory) != NULL
    if is_shareable and not segments.forked:
        block = tag_of(memory).block
        if block.cell_class < 0:
            give_back(block, block.size)
        else:
            free_cell(block, memory)
    segments.unlock()
    return is_shareable


cdef inline void free_cell(Block *block, char *memory) noexcept:
    if is_full(block):
        move(block, TAKEN, block.cell_class)
    (<char **>memory)[0] = block.free_cell
    block.free_cell = memory
    block.cells -= 1
    if block.cells == 0 and block.next != block:
        move(block, block.cell_class, TAKEN)
        give_back(block, 1 << SLAB_ORDER)


cdef i64 size_of(char *memory) noexcept:
    return tag_of(memory).size


cdef bint resize(char *memory, i64 size) noexcept:
    """Grow in place, if the block has room: an array that grows by small steps is then seldom copied."""
    global live_bytes
    cdef Tag *tag = tag_of(memory)
    cdef Block *block = tag.block
    if block.cell_class >= 0 or segments.forked or size < tag.size:
        return False
    if size > block.start + block.capacity - memory:
        return False
    segments.lock()
    live_bytes += size - tag.size
    segments.unlock()
    block.size += size - tag.size
    block.dirty = max(block.dirty, memory + size - block.start)
    tag.size = size
    return True


@cython.final
cdef class Allocation:
    """Shareable memory, as a buffer. It is freed with its last reference.

    A forked child has no peers, so there a `private` one is ordinary memory.
    """

    cdef char *memory
    cdef char *ordinary
    cdef readonly i64 address, size
    cdef object __weakref__

    def __cinit__(self, i64 size, i64 alignment=64, bint zeroed=True, bint for_window=False, bint private=False):
        if size < 0:
            raise ValueError(f"negative size {size}")
        cdef Contents contents = WINDOW if for_window else ZEROS if zeroed else ANY
        self.size, alignment = size, max(alignment, 64)
        if not segments.forked:
            self.memory = allocate(size, alignment, contents, private)
        elif private:
            self.ordinary = <char *>stdlib.calloc(<size_t>size + alignment, 1)
            self.memory = self.ordinary + (-<i64>self.ordinary & (alignment - 1))
        else:
            raise MemoryError("a forked child cannot allocate shareable memory")
        if self.memory == NULL:
            raise shortage(errno, "allocate", size)
        self.address = <i64>self.memory

    def __dealloc__(self):
        if not free(self.memory):
            stdlib.free(self.ordinary)

    def __getbuffer__(self, Py_buffer *view, int flags):
        PyBuffer_FillInfo(view, self, self.memory, self.size, False, flags)

    def share_with_children(self):
        """Make it no longer private, so that it costs a fork nothing. A cell stays as the rest of its slab is."""
        if not segments.forked and tag_of(self.memory).block.cell_class < 0:
            segments.lock()
            set_private(tag_of(self.memory).block, False)
            segments.unlock()

    def reserve(self):
        """Take the pages now, so that a shortage is an exception here and not a bus error later. Return self."""
        if tag_of(self.memory).block.cell_class >= 0:  # a cell is small, and has been touched
            return self
        segment = segments.segment_at(self.address)
        if not extend(segment.descriptor, self.address - segment.address, self.size):
            raise shortage(errno, "reserve", self.size)
        return self


cdef object shortage(int error, str verb, i64 size):
    reason = "no host has that much" if error == EINVAL else os.strerror(error) + limits.cause(error)
    return MemoryError(f"cannot {verb} {size} bytes of shareable memory: {reason}")
