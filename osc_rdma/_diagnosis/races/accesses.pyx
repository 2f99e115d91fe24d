"""The bytes of one target that operations touch, and the search for those that race."""

cimport cython
from libc.stdint cimport uint64_t
from libc.stdlib cimport free, realloc
from libc.string cimport memset

from osc_rdma._datatypes.layout cimport MAX_RUNS, Cursor, Fragment, Run, advance, rewind
from osc_rdma._system.atomics cimport prefetch, trailing_zeros

cdef enum:
    DIGIT = 8            # bits
    AHEAD = 12           # accesses, which the sweep has the processor fetch
    MOST_REACHING = 128  # accesses that one is compared with. Thousands that all overlap would take their square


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
        """Add accesses like `model` for exactly the span's bytes. False if only `most` of them are added."""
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
        self.count = before + most
        return False

    cdef int find_conflicts(self, report) except -1:
        """Call `report(first, second, low, high, is_certain)` with pairs that race. It sweeps them by address."""
        if self.count < 2 or are_all_alike(self.items, self.count):
            return 0
        cdef bytearray room = bytearray(2 * self.count * sizeof(Start))
        cdef Start *order = <Start *><char *>room
        cdef i64 index
        for index in range(self.count):
            order[index] = Start(self.items[index].low, &self.items[index])
        return sweep(sort(order, order + self.count, self.count), self.count, report)


cdef struct Start:
    i64 low
    Access *access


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


cdef inline bint only_reads(const Access *access) noexcept:
    return access.use in (READ, ATOMIC_READ, SHARED_HOLD, LOAD, VIEW)


cdef inline bint have_same_elements(const Access *first, const Access *second, i64 distance) noexcept:
    if (first.element_size == 1 and not first.type) or (second.element_size == 1 and not second.type):
        return True  # plain bytes
    if first.element_size != second.element_size or first.index != second.index:
        return False
    if first.type and second.type and first.type != second.type:
        return False
    return first.index or distance % first.element_size == 0  # a pair's parts are blocks of their own


cdef inline bint is_harmless(const Access *plain, const Access *other) noexcept:
    """The exceptions for what a target does to its own memory."""
    if plain.use == VIEW:  # which bytes it has used is not known
        return other.low > plain.low or other.high < plain.high or other.length < other.stride
    return (plain.use == STORE or plain.use == FOUND_STORE) and other.use == ATOMIC_READ  # a flag


cdef inline bint is_certain(const Access *first, const Access *second) noexcept:
    """Of two that conflict: whether they race however their ranks may have synchronised."""
    if first.rank == second.rank:
        return not are_ordered(first, second)
    if first.use >= FOUND_STORE or second.use >= FOUND_STORE:
        return False
    if first.epoch != PASSIVE and first.epoch == second.epoch:
        return True
    return second.moment <= first.position if first.position < second.position else first.moment <= second.position


cdef inline bint race(const Access *first, const Access *second, Overlap *found) noexcept:
    if (only_reads(first) and only_reads(second)) or (are_ordered(first, second) and not is_certain(first, second)):
        return False
    if first.rank == second.rank and first.operation == second.operation:
        return False
    if first.high == 0 and not (first.is_unchecked or second.is_unchecked):  # locks that are truly taken never meet
        return False
    if is_harmless(first, second) or is_harmless(second, first) or not overlap(first, second, found):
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


cdef Start *sort(Start *order, Start *spare, i64 count) noexcept:
    """Stably, by the digits in which the addresses differ. Return whichever of the two arrays has the result."""
    cdef i64[1 << DIGIT] places
    cdef i64 index, total, least = order[0].low
    cdef uint64_t differing = 0
    cdef int shift
    for index in range(count):
        least = min(least, order[index].low)
    for index in range(count):
        differing |= order[index].low - least
    while differing:
        shift = trailing_zeros(differing)
        differing &= ~(<uint64_t>((1 << DIGIT) - 1) << shift)
        memset(places, 0, sizeof(places))
        for index in range(count):
            places[digit_of(order[index].low - least, shift)] += 1
        total = 0
        for index in range(1 << DIGIT):
            places[index], total = total, total + places[index]
        for index in range(count):
            spare[places[digit_of(order[index].low - least, shift)]] = order[index]
            places[digit_of(order[index].low - least, shift)] += 1
        order, spare = spare, order
    return order


cdef inline uint64_t digit_of(uint64_t number, int shift) noexcept:
    return number >> shift & ((1 << DIGIT) - 1)


cdef inline bint stands_for(const Access *later, const Access *earlier) noexcept:
    """Whether what comes still later, and races with `earlier`, does with `later` too."""
    if later.low != earlier.low or later.high != earlier.high:
        return False
    if later.length != earlier.length or later.stride != earlier.stride or later.is_unchecked != earlier.is_unchecked:
        return False
    if later.rank == earlier.rank and later.site == earlier.site:
        return later.use == earlier.use and later.type == earlier.type
    return (later.use == WRITE or later.use == EXCLUSIVE_HOLD) and are_ordered(later, earlier)


cdef int sweep(const Start *order, i64 count, report) except -1:
    """`reaching` has earlier accesses that reach as far as the current one begins: of too many, the newest."""
    cdef (Access *)[MOST_REACHING] reaching
    cdef i64 index, at, oldest, reached = 0, following = 0
    cdef Access *access
    cdef Access *other
    cdef Overlap found
    cdef bint may_forget, certain
    cdef set reported = set()
    for index in range(count):
        other = order[min(index + AHEAD, count - 1)].access
        prefetch(&other.high)
        prefetch(&other.use)
        access, at, oldest = order[index].access, 0, 0
        if access.use == UNSEEN_WRITE:
            continue
        while following < count and order[following].low <= access.low:
            following += 1
        # Accesses that begin at one byte come in the ledger's order. One that begins later may be older than they.
        may_forget = following == count or order[following].low >= access.high or reached > MOST_REACHING // 2
        while at < reached:
            other = reaching[at]
            if other.high > access.low and race(other, access, &found):
                certain = is_certain(other, access)
                if (other.site, access.site, certain) not in reported:
                    reported.add((other.site, access.site, certain))
                    report(other[0], access[0], found.low, found.high, certain)
            if other.high <= access.low or (may_forget and stands_for(access, other)):
                reached -= 1
                reaching[at] = reaching[reached]
            else:
                oldest = at if other.position < reaching[oldest].position else oldest
                at += 1
        if reached == MOST_REACHING:
            miss(FAR_APART)
        reaching[oldest if reached == MOST_REACHING else reached] = access
        reached += reached < MOST_REACHING
    return 0
