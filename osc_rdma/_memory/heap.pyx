"""The allocator of shareable memory. The GIL is its lock.

Blocks are powers of two. Only touched pages cost memory, so rounding up wastes address space alone, and blocks never
need to be split or joined. Small requests share a block, a slab of equal cells. A freed block stays warm (keeps its
pages) within a budget, because faulting shared pages in again costs several times more than using them.
"""

import os

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from libc.errno cimport ENOMEM, errno
from libc.stdlib cimport calloc
from libc.string cimport memset
from posix.mman cimport madvise, mincore
from posix.unistd cimport _SC_PAGESIZE, sysconf

from osc_rdma._memory cimport segments
from osc_rdma._memory.segments cimport HUGE_PAGE
from osc_rdma._system.linux cimport MADV_COLLAPSE, set_errno

cdef extern from "<unistd.h>" nogil:
    enum: _SC_PHYS_PAGES, _SC_AVPHYS_PAGES
    int leading_zeros "__builtin_clzll"(unsigned long long value)

cdef enum:
    SMALLEST_ORDER = 16
    SLAB_ORDER = 18
    ORDERS = 47
    LARGEST_CELL = 32768
    CLASSES = 64
    ALWAYS_WARM = 33554432


cdef struct Block:
    char *start
    int order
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
cdef (Block *)[CLASSES] slabs  # circular; those with a free cell
cdef char *unused = NULL
cdef char *segment_end = NULL
cdef i64 live_bytes = 0, warm_bytes = 0, clock = 0
cdef const bint *forked = segments.forked_flag()
cdef i64 page = sysconf(_SC_PAGESIZE)
cdef i64 physical = sysconf(_SC_PHYS_PAGES) * page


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


cdef Block *carve(int order) noexcept:
    global unused, segment_end
    cdef i64 size = <i64>1 << order, added
    cdef char *start = unused + (-<i64>unused & (min(size, <i64>HUGE_PAGE) - 1))
    if size > segment_end - start:
        start = segments.grow(size, &added)
        if start == NULL:
            return NULL
        if added - size > segment_end - unused:
            unused, segment_end = start + size, start + added
    else:
        unused = start + size
    cdef Block *block = <Block *>calloc(1, sizeof(Block))
    if block:
        block.start, block.order = start, order
    return block


cdef Block *take(int order, i64 size) noexcept:
    global live_bytes, warm_bytes
    cdef Block *block = warm[order]
    if block:
        unlink(&warm[order], block)
        warm_bytes -= block.dirty
    elif cold[order]:
        block = cold[order]
        unlink(&cold[order], block)
    else:
        block = carve(order)
    if block:
        block.size, block.cell_class, block.lazy = size, -1, False
        live_bytes += size
    return block


cdef void cool(Block *block) noexcept:
    segments.discard(block.start, <i64>1 << block.order, block.dirty)
    block.dirty = 0
    link(&cold[block.order], block)


cdef bint is_resident(Block *block) noexcept:
    cdef unsigned char present = 0
    cdef i64 sample
    for sample in range(1, 16, 2):
        if mincore(block.start + (block.dirty // 16 * sample & -page), page, &present) or not present & 1:
            return False
    return True


cdef void give_back(Block *block, i64 size) noexcept:
    global live_bytes, warm_bytes, clock
    cdef Block *oldest
    cdef int order
    live_bytes -= size
    if block.lazy and not is_resident(block):
        cool(block)  # zeroing it for the next user would fill its holes
    else:
        clock += 1
        block.freed = clock
        warm_bytes += block.dirty
        link(&warm[block.order], block)
    while warm_bytes > ALWAYS_WARM + min(2 * live_bytes, physical // 16):
        oldest = NULL
        for order in range(SMALLEST_ORDER, ORDERS):
            if warm[order] and (oldest == NULL or warm[order].previous.freed < oldest.freed):
                oldest = warm[order].previous
        unlink(&warm[oldest.order], oldest)
        warm_bytes -= oldest.dirty
        cool(oldest)


cdef void use_huge_pages(char *start, i64 size) noexcept nogil:
    """Fill in whole huge pages, where the kernel can. It wants one small page in each to begin with."""
    cdef i64 first = (<i64>start + HUGE_PAGE - 1) & -<i64>HUGE_PAGE, end = (<i64>start + size) & -<i64>HUGE_PAGE
    cdef i64 at = first
    while at < end:
        if not segments.reserve(<char *>at, 1):
            return
        (<volatile char *>at)[0] = (<volatile char *>at)[0]
        at += HUGE_PAGE
    if first < end:
        madvise(<void *>first, end - first, MADV_COLLAPSE)


cdef char *allocate_block(i64 size, i64 alignment, Contents contents) noexcept:
    set_errno(ENOMEM)
    if size >> (ORDERS - 3) or alignment >> (ORDERS - 3):
        return NULL
    cdef i64 used = size + alignment
    cdef Block *block = take(max(64 - leading_zeros(used - 1), <int>SMALLEST_ORDER), used)
    if block == NULL:
        return NULL
    cdef char *memory = block.start + sizeof(Tag)
    memory += -<i64>memory & (alignment - 1)
    if contents == ZEROS:
        block.lazy = block.dirty < used and used > HUGE_PAGE // 8
        memset(memory, 0, max(min(size, block.start + block.dirty - memory), 0))
    elif used > block.dirty + 2 * HUGE_PAGE and used < physical // 16:
        block.lazy = sysconf(_SC_AVPHYS_PAGES) * page < physical // 4
        if not block.lazy:
            use_huge_pages(block.start + block.dirty, used - block.dirty)
    else:
        block.lazy = used > block.dirty + 2 * HUGE_PAGE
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
    link(&slabs[cell_class], slab)
    return slab


cdef inline bint is_full(Block *slab) noexcept:
    return slab.free_cell == NULL and slab.fresh_cell + slab.size > slab.start + (1 << SLAB_ORDER)


cdef char *allocate(i64 size, i64 alignment, Contents contents) noexcept:
    """`alignment` is a power of two, 64 at least. On failure return null, with errno set."""
    cdef i64 cell
    cdef char *memory
    if size > LARGEST_CELL - <i64>sizeof(Tag) or alignment > 64:
        return allocate_block(size, alignment, contents)
    cdef int cell_class = class_of(size + sizeof(Tag), &cell)
    cdef Block *slab = slabs[cell_class] if slabs[cell_class] else new_slab(cell_class, cell)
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
        unlink(&slabs[cell_class], slab)
    tag_of(memory)[0] = Tag(slab, size)
    if contents == ZEROS:
        memset(memory, 0, size)
    return memory


cdef void free(char *memory) noexcept:
    if forked[0]:
        return
    cdef Block *block = tag_of(memory).block
    if block.cell_class < 0:
        give_back(block, block.size)
        return
    if is_full(block):
        link(&slabs[block.cell_class], block)
    (<char **>memory)[0] = block.free_cell
    block.free_cell = memory
    block.cells -= 1
    if block.cells == 0 and block.next != block:
        unlink(&slabs[block.cell_class], block)
        give_back(block, 1 << SLAB_ORDER)


cdef i64 size_of(char *memory) noexcept:
    return tag_of(memory).size


cdef bint resize(char *memory, i64 size) noexcept:
    """Grow in place, if the block has room: an array that grows by small steps is then copied once a doubling."""
    global live_bytes
    cdef Tag *tag = tag_of(memory)
    cdef Block *block = tag.block
    if block.cell_class >= 0 or forked[0] or size < tag.size:
        return False
    if size > block.start + (<i64>1 << block.order) - memory:
        return False
    live_bytes += size - tag.size
    block.size += size - tag.size
    block.dirty = max(block.dirty, memory + size - block.start)
    tag.size = size
    return True


@cython.final
cdef class Allocation:
    """Shareable memory, as a buffer. It is freed with its last reference."""

    cdef char *memory
    cdef readonly i64 size

    def __cinit__(self, i64 size, i64 alignment=64, bint zeroed=True):
        if size < 0:
            raise ValueError(f"negative size {size}")
        if forked[0]:
            raise MemoryError("a forked child cannot allocate shareable memory")
        self.memory, self.size = allocate(size, max(alignment, 64), ZEROS if zeroed else ANY), size
        if self.memory == NULL:
            raise MemoryError(f"cannot allocate {size} bytes of shareable memory: {os.strerror(errno)}")

    def __dealloc__(self):
        if self.memory:
            free(self.memory)

    def __getbuffer__(self, Py_buffer *view, int flags):
        PyBuffer_FillInfo(view, self, self.memory, self.size, False, flags)

    @property
    def address(self):
        return <i64>self.memory

    def reserve(self):
        """Take the pages now, so that a shortage is an exception here and not a bus error later. Return self."""
        cdef bint reserved
        cdef char *start = self.memory - sizeof(Tag)
        cdef i64 size = self.size + sizeof(Tag)
        if tag_of(self.memory).block.cell_class >= 0:  # a cell is small, and has been touched
            return self
        with nogil:
            use_huge_pages(<char *>(<i64>start & -page), size + <i64>start % page)
            reserved = segments.reserve(start, size)
        if not reserved:
            raise MemoryError(f"cannot reserve {self.size} bytes of shareable memory: {os.strerror(errno)}")
        return self
