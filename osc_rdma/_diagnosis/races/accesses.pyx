"""The bytes of one target that operations touch, and the search for those that conflict."""

cimport cython
from libc.stdlib cimport free, realloc
from libc.string cimport memcpy

from osc_rdma._datatypes.layout cimport MAX_RUNS, Cursor, Fragment, Run, advance, rewind

cdef enum:
    WORK_AN_ACCESS = 64   # comparisons. Thousands of accesses that all overlap would take their square
    LEAST_WORK = 1000000


@cython.final
cdef class Accesses:
    def __dealloc__(self):
        free(self.items)

    cdef Access *extend(self, i64 count) except NULL:
        """Return the first of so many new accesses."""
        cdef Access *grown
        if self.count + count >= self.room:
            grown = <Access *>realloc(self.items, 2 * (self.count + count + 1) * sizeof(Access))
            if grown == NULL:
                raise MemoryError("no memory to check accesses")
            self.items, self.room = grown, 2 * (self.count + count + 1)
        self.count += count
        return &self.items[self.count - count]

    cdef bint add_blocks(self, const Access *model, const Span *span, i64 most) except -1:
        """Add accesses like `model` for exactly the span's bytes. False, with none added, if that takes over `most`."""
        cdef Run[MAX_RUNS] runs
        cdef Fragment fragment
        cdef Cursor cursor
        cdef i64 index, before = self.count
        rewind(&cursor, span)
        while cursor.left and self.count - before <= most:
            advance(&cursor, cursor.left, &fragment, runs, MAX_RUNS)
            if not fragment.blocks:
                cover(self.extend(1), model, fragment.address, Run(0, fragment.bytes, 1, 0))
            for index in range(fragment.blocks):
                cover(self.extend(1), model, fragment.address, runs[index])
        if self.count - before <= most:
            return True
        self.count = before
        return False

    cdef bint has_foreign_write(self, const Access *own) noexcept:
        """Whether the ledger has got a write to some of these bytes since `own` began."""
        cdef const Access *other
        cdef Overlap found
        cdef i64 index
        for index in range(self.count):
            other = &self.items[index]
            if not other.is_own and other.moment >= own.moment and writes(other) and overlap(own, other, &found):
                return True
        return False

    cdef int find_conflicts(self, report) except -1:
        """Call `report(first, second, low, high)` with pairs that conflict. It sweeps them by their lowest bytes."""
        if self.count < 2 or are_all_alike(self.items, self.count):
            return 0
        cdef bytearray room = bytearray(2 * self.count * sizeof(Access *))
        cdef Access **order = <Access **><char *>room
        cdef i64 index
        for index in range(self.count):
            order[index] = &self.items[index]
        sort(order, order + self.count, self.count)
        return sweep(order, order + self.count, self.count, report)


cdef inline void cover(Access *access, const Access *model, i64 address, Run run) noexcept:
    cdef i64 reach = (run.count - 1) * run.stride
    access[0] = model[0]
    access.low, access.high = address + run.offset + min(reach, 0), address + run.offset + max(reach, 0) + run.length
    access.length, access.stride = run.length, abs(run.stride)
    if run.count == 1 or access.stride <= run.length:
        access.length = access.stride = access.high - access.low


cdef struct Overlap:
    i64 low, high
    i64 distance  # between the starts of the two blocks


cdef bint overlap(const Access *first, const Access *second, Overlap *found) noexcept:
    """Find the first bytes that both touch."""
    cdef const Access *sparse = first if first.stride >= second.stride else second
    cdef const Access *dense = second if sparse == first else first
    cdef i64 low = max(first.low, second.low), high = min(first.high, second.high), other, steps = 0
    if low >= high:
        return False
    cdef i64 start = low - (low - sparse.low) % sparse.stride
    while start < high:
        other = max(start, low) - (max(start, low) - dense.low) % dense.stride
        if other + dense.length <= max(start, low):
            other += dense.stride
        found[0] = Overlap(max(start, other), min(start + sparse.length, other + dense.length, high), start - other)
        if found.low < found.high:
            return True
        steps += 1
        if steps == 3 and sparse.stride % dense.stride == 0:  # all later blocks lie as this one does
            return False
        start += sparse.stride
    return False


cdef inline bint is_atomic(const Access *access) noexcept:
    return access.use == ATOMIC_READ or access.use == ATOMIC_WRITE


cdef inline bint only_reads(const Access *access) noexcept:
    return access.use == READ or access.use == ATOMIC_READ or access.use == SHARED_HOLD


cdef inline bint have_same_elements(const Access *first, const Access *second, i64 distance) noexcept:
    if (first.element_size == 1 and not first.type) or (second.element_size == 1 and not second.type):
        return True  # plain bytes
    if first.element_size != second.element_size or first.index != second.index:
        return False
    if first.type and second.type and first.type != second.type:
        return False
    return first.index or distance % first.element_size == 0  # a pair's parts are blocks of their own


cdef inline bint conflict(const Access *first, const Access *second, Overlap *found) noexcept:
    if (only_reads(first) and only_reads(second)) or first.use == UNSEEN_WRITE or second.use == UNSEEN_WRITE:
        return False
    if first.rank == second.rank and first.operation == second.operation:
        return False
    if not (first.is_own and second.is_own):
        if first.is_own == second.is_own:
            return False
        if first.moment > second.moment if first.is_own else second.moment > first.moment:
            return False  # the other one had taken effect before ours began
    if not overlap(first, second, found):
        return False
    return not (is_atomic(first) and is_atomic(second) and have_same_elements(first, second, found.distance))


cdef bint are_all_alike(const Access *items, i64 count) noexcept:
    """Whether all only read, or all are atomic on the same grid of elements. That spares most streams their sort."""
    cdef bint all_read = True, all_atomic = True
    cdef i64 index = 0
    while index < count and (all_read or all_atomic):
        all_read &= only_reads(&items[index])
        all_atomic = (
            all_atomic and is_atomic(&items[index]) and items[index].type == items[0].type
            and have_same_elements(&items[index], items, (items[index].low - items[0].low) | items[index].stride)
        )
        index += 1
    return all_read or all_atomic


cdef void sort(Access **order, Access **spare, i64 count) noexcept:
    """By merging, which takes no time over what is in order already."""
    cdef i64 half = count // 2, left = 0, right = half, index = 0, takes_right
    if count < 2:
        return
    sort(order, spare, half)
    sort(order + half, spare, count - half)
    if order[half - 1].low <= order[half].low:
        return
    memcpy(spare, order, half * sizeof(Access *))
    while left < half and right < count:  # without a branch, which would be guessed wrong half of the time
        takes_right = order[right].low < spare[left].low
        order[index] = (&order[right] if takes_right else &spare[left])[0]
        left += 1 - takes_right
        right += takes_right
        index += 1
    memcpy(order + index, spare + left, (half - left) * sizeof(Access *))


cdef inline bint stands_for(const Access *kept, const Access *other) noexcept:
    """Whether every later access that conflicts with `other` does with `kept` too."""
    return (
        kept.low == other.low and kept.high == other.high and kept.length == other.length
        and kept.stride == other.stride and kept.use == other.use and kept.type == other.type
        and kept.site == other.site and kept.is_own == other.is_own
        and (kept.moment <= other.moment if kept.is_own else kept.moment >= other.moment)
    )


cdef int sweep(Access **order, Access **reaching, i64 count, report) except -1:
    """`reaching` has those earlier accesses that reach as far as the current one begins."""
    cdef i64 index, at, reached = 0, work = LEAST_WORK + WORK_AN_ACCESS * count, last_first = -1, last_second = -1
    cdef Access *access
    cdef Access *other
    cdef Overlap found
    cdef bint is_needed
    for index in range(count):
        access, is_needed, at = order[index], True, 0
        work -= reached
        while at < reached:
            other = reaching[at]
            if conflict(other, access, &found) and (other.site != last_first or access.site != last_second):
                last_first, last_second = other.site, access.site
                report(other[0], access[0], found.low, found.high)
            is_needed &= not stands_for(other, access)
            if other.high <= access.low or (is_needed and stands_for(access, other)):
                reached -= 1
                reaching[at] = reaching[reached]
            else:
                at += 1
        if work < 0:
            reached = 0
        if is_needed:
            reaching[reached] = access
            reached += 1
    return 0
