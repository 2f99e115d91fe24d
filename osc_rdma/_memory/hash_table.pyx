"""A hash table of bytes that grows and shrinks by itself, without the GIL. table_format.pxd has its requests.

Entries are appended to a log, and an index with linear probing finds them. A removed entry keeps its slot for its key.
When either is full, or both are mostly empty, the log is compacted in place and the index is made anew behind it. The
memory for that is taken first, so a shortage changes nothing. Hashes come with the requests, and must be well mixed.

A shared table is a sparse file: a page with the header, and the body. Whichever process holds the lock may resize it,
and each brings its mapping up to date when it next holds the lock. That lock tells of a holder that has died.
"""

cimport cython
from libc.errno cimport EFBIG, EINVAL, ENOMEM, errno
from libc.stdint cimport uint64_t
from libc.stdlib cimport free, realloc
from libc.string cimport memcpy, memmove, memset
from posix.mman cimport MADV_REMOVE, MAP_FAILED, madvise, mremap, munmap

from osc_rdma._datatypes.layout cimport OP_MINLOC
from osc_rdma._datatypes.reduction cimport allows, element_size
from osc_rdma._memory.available cimport available, find_limits
from osc_rdma._memory.files cimport HUGE_PAGE, largest_file, map_file, page, whole_pages
from osc_rdma._memory.table_format cimport (
    ABSENT, ADD, CLEAR, COMBINE, KEY_SHIFT, LIST, MARK, REMOVE, SET_DEFAULT, STORE, TAKE_OLDEST, VERBS, Order, Outcome,
    Record, after, end_of, extend, size_of, value_of, whole_words,
)
from osc_rdma._system cimport mutex
from osc_rdma._system.atomics cimport fence_release, peek, poke, prefetch, relax, release
from osc_rdma._system.linux cimport MADV_POPULATE_WRITE
from osc_rdma._system.robust_mutex cimport EOWNERDEAD, make_robust, recover

from osc_rdma._memory import files
from osc_rdma._system.limits import refusal

cdef extern from "<sys/mman.h>":
    enum: MREMAP_MAYMOVE

cdef enum:
    PLACE_BITS = 40   # of a slot: where its entry lies, plus 8. The low bits of the hash are above them
    SMALL = 1048576   # bytes of a body that is not worth shrinking, or prefetching from
    LARGE = 67108864  # bytes of entries, from which the table grows by a half, and no longer doubles
    TIGHT = 4         # it grows by a sixteenth, if there is no memory for more
    SPARE = 33554432  # bytes
    AHEAD = 32        # times 16 bytes of records, whose cache misses overlap
    FORESEEN = 16384  # further entries of a request, at most, for which room is made at once
    SPINS = 64


@cython.final
@cython.no_gc
cdef class Table:
    """As constructed, it is private to one thread, and has room for about so many small entries."""

    def __init__(self, i64 count=0):
        self.header = &self.own_header
        if rebuild(self, count, count * sizeof(Record)):
            raise MemoryError("no memory for a hash table")

    def __dealloc__(self):
        if self.header_page is None:
            free(self.body)
        elif self.body:
            munmap(self.body, self.mapped)

    @staticmethod
    def create(int fd, int rank, int sharers):
        """In an empty file. So many tables of this host may be growing at once."""
        cdef i64 size = min(largest_file() & -page, <i64>1 << (PLACE_BITS - 1))
        find_limits()
        files.resize(fd, max(size, 2 * page))
        cdef Table table = Table.open(fd, rank)
        table.header.largest, table.header.spare = size - page, SPARE + sharers * <i64>HUGE_PAGE
        cdef int error = make_robust(&table.header.lock) or rebuild(table, 0, 0)
        if error:
            raise refusal(error, "make a hash table")
        return table

    @staticmethod
    def open(int fd, int rank):
        """It does not keep the descriptor."""
        cdef Table table = Table.__new__(Table)
        table.header_page = Mapping(fd, page)
        table.header, table.rank = <Header *>table.header_page.address, rank
        table.body, table.mapped = map_file(fd, page, page, 1), page
        if table.body == NULL:
            raise refusal(errno, "map a hash table")
        return table

    @property
    def mark(self):
        return peek(&self.header.mark)

    cdef bint attempt(self, const Bytes *request, Bytes *answer) noexcept nogil:
        """`execute`, on a shared table. False, with nothing done, if its lock stays busy."""
        cdef Header *header = self.header
        cdef int spins = SPINS
        while peek(&header.holder) and spins:
            spins -= 1
            relax()
        cdef int error = mutex.try_lock(&header.lock)
        if error == EOWNERDEAD:
            header.lost = header.lost or header.holder
            recover(&header.lock)
        elif error:
            return False
        poke(&header.holder, self.rank + 1)
        fence_release()  # no change comes before that store, or after the one below: who finds us dead reads `holder`
        if header.lost or not remap(self, header.size):
            (<Outcome *>answer.data)[0] = Outcome(sizeof(Outcome), -header.lost or ENOMEM, 0, 0, 0)
        else:
            self.execute(request, answer)
        release(&header.holder, 0)
        mutex.unlock(&header.lock)
        return True

    cdef void execute(self, const Bytes *request, Bytes *answer) noexcept nogil:
        """`answer` has just the room for its `Outcome`. After an error, the records before that one have been done."""
        cdef const Order *order = <const Order *>request.data
        cdef Header *header = self.header
        cdef int error = 0
        if order.verb <= COMBINE:
            error = for_records(self, order, end_of(request), answer)
        elif order.verb == LIST or order.verb == TAKE_OLDEST:
            error = walk_log(self, order, answer)
        elif order.verb == CLEAR:
            header.first = header.end = header.count = header.live = 0
            error = rebuild(self, 0, 0)
        elif order.verb == ADD:
            header.word += order.number
        elif order.verb == MARK:
            poke(&header.mark, header.mark or order.number)
        if order.verb in (REMOVE, STORE, TAKE_OLDEST) and header.size > 4 * header.live + 64 * header.count + SMALL:
            rebuild(self, 0, 0)
        (<Outcome *>answer.data)[0] = Outcome(answer.size, error, header.count, header.word, header.mark)


cdef bint is_well_formed(const Bytes *request) noexcept nogil:
    cdef const Order *order = <const Order *>request.data
    if request.size < <i64>sizeof(Order) or not 0 <= order.verb < VERBS:
        return False
    if order.verb == COMBINE and not (order.operator.op < OP_MINLOC and allows(order.operator)):
        return False
    cdef const Record *record = <const Record *>(order + 1)
    while record + 1 <= end_of(request):
        if record.key & ABSENT or (order.verb == COMBINE and record.value_size != element_size(order.operator)):
            return False
        record = after(record)
    return record == end_of(request)


# Entries

cdef inline uint64_t *index_of(Table self) noexcept nogil:
    return <uint64_t *>(self.body + self.header.capacity)


cdef inline Record *record_in(Table self, uint64_t slot) noexcept nogil:
    return <Record *>(self.body + (slot & ((<uint64_t>1 << PLACE_BITS) - 1)) - 8)


cdef inline bint has_same_key(const Record *entry, const Record *record) noexcept nogil:
    cdef i64 word
    if entry.hash != record.hash or entry.key & ~ABSENT != record.key:
        return False
    for word in range(whole_words(record.key >> KEY_SHIFT) >> 3):
        if (<const i64 *>(entry + 1))[word] != (<const i64 *>(record + 1))[word]:
            return False
    return True


cdef inline uint64_t *find(Table self, const Record *record) noexcept nogil:
    """The slot of its key, or else the empty one that the key would take."""
    cdef uint64_t *index = index_of(self)
    cdef i64 at = scale(record.hash, self.header.slots)
    while index[at] and (
        (index[at] ^ record.hash << PLACE_BITS) >> PLACE_BITS or not has_same_key(record_in(self, index[at]), record)
    ):
        at = at + 1 if at + 1 < self.header.slots else 0
    return &index[at]


cdef inline Record *entry_in(Table self, uint64_t slot) noexcept nogil:
    return record_in(self, slot) if slot and not record_in(self, slot).key & ABSENT else NULL


cdef inline void erase(Table self, Record *entry) noexcept nogil:
    entry.key |= ABSENT
    self.header.count -= 1
    self.header.live -= size_of(entry)


cdef inline void enter_last(Table self, uint64_t *slot) noexcept nogil:
    """Make an entry of the record that lies at the end of the log."""
    cdef Header *header = self.header
    cdef const Record *entry = <Record *>(self.body + header.end)
    header.used += not slot[0]
    slot[0] = entry.hash << PLACE_BITS | <uint64_t>(header.end + 8)
    header.end += size_of(entry)


cdef inline int store(Table self, uint64_t *slot, const Record *record, i64 rest) noexcept nogil:
    """`rest` has the bytes of the request from this record on."""
    cdef Header *header = self.header
    cdef Record *entry = entry_in(self, slot[0])
    cdef i64 size = size_of(record)
    cdef int error
    if entry and size_of(entry) == size:
        memcpy(entry, record, size)
        return 0
    if header.end + size > header.capacity or 2 * header.used >= header.slots:
        if error := rebuild(self, min(rest // size, <i64>FORESEEN), rest):
            return error
        slot = find(self, record)
        entry = entry_in(self, slot[0])
    if entry:
        erase(self, entry)
    memcpy(self.body + header.end, record, size)
    enter_last(self, slot)
    header.count += 1
    header.live += size
    return 0


cdef inline bint add_to_answer(Bytes *answer, const Record *entry, bint with_key, bint with_value) noexcept nogil:
    cdef Record head = Record(0, ABSENT, 0)
    if entry:
        head = Record(entry.hash, entry.key * with_key, entry.value_size * with_value)
    cdef Record *copy = <Record *>extend(answer, size_of(&head))
    if copy == NULL:
        return False
    copy[0] = head
    if entry:
        memcpy(copy + 1, entry + 1, whole_words(head.key >> KEY_SHIFT))
        memcpy(value_of(copy), value_of(entry), whole_words(head.value_size))
    return True


cdef inline void prefetch_entry(Table self, const Record *record) noexcept nogil:
    cdef const uint64_t *index = index_of(self)
    cdef i64 at = scale(record.hash, self.header.slots)
    cdef uint64_t slot = index[at]
    if at + 1 < self.header.slots:
        slot = index[at + (((slot ^ record.hash << PLACE_BITS) >> PLACE_BITS) != 0)]
    prefetch(record_in(self, slot))
    prefetch(<char *>record_in(self, slot) + 31)


cdef int for_records(Table self, const Order *order, const Record *end, Bytes *answer) noexcept nogil:
    cdef const Record *record = <const Record *>(order + 1)
    cdef const Record *near = record
    cdef const Record *far = record
    cdef Record *entry
    cdef uint64_t *slot
    cdef int error = 0, verb = order.verb
    while record < end and not error:
        if self.header.size > SMALL:
            while far < end and far < record + 2 * AHEAD:
                prefetch(index_of(self) + scale(far.hash, self.header.slots))
                far = after(far)
            while near < end and near < record + AHEAD:
                prefetch_entry(self, near)
                near = after(near)
        slot = find(self, record)
        entry = entry_in(self, slot[0])
        if verb == COMBINE and entry and entry.value_size == record.value_size:
            combine(order.operator, value_of(entry), value_of(record))
        elif verb < STORE and not add_to_answer(answer, record if verb == SET_DEFAULT and not entry else entry, False,
                                                order.number):
            error = ENOMEM
        elif verb == REMOVE and entry:
            erase(self, entry)
        elif verb >= STORE or (verb == SET_DEFAULT and not entry):
            error = store(self, slot, record, <char *>end - <char *>record)
        record = after(record)
    return error


cdef int walk_log(Table self, const Order *order, Bytes *answer) noexcept nogil:
    cdef Header *header = self.header
    cdef Record *entry = <Record *>(self.body + header.first)
    cdef bint takes = order.verb == TAKE_OLDEST
    cdef i64 left = (header.count + 1) // 2 if takes else header.count
    while left:
        if not entry.key & ABSENT:
            if not add_to_answer(answer, entry, True, takes or order.number):
                return 0 if takes and answer.size > <i64>sizeof(Outcome) else ENOMEM  # what is taken must arrive
            left -= 1
            if takes:
                erase(self, entry)
                header.first = <char *>after(entry) - self.body
                left *= answer.size <= order.number
        entry = after(entry)
    return 0


# Memory

cdef int rebuild(Table self, i64 more, i64 room) noexcept nogil:
    """Make room for so many more entries, and bytes. Unless this returns an error, slots and entries have moved."""
    cdef Header *header = self.header
    cdef i64 needed = header.live + room, count = header.count + more, capacity, slots, size
    cdef int error, shift = needed >= LARGE
    while True:
        capacity = whole_words(needed + (needed >> shift)) + 1024
        slots = 2 * (count + (count >> shift)) + 64
        size = whole_pages(capacity + 8 * slots)
        if size <= header.size or not (error := grow(self, size)):
            break
        if shift == TIGHT:
            return error
        shift = TIGHT
    compact(self)
    header.capacity, header.slots, header.first, header.end, header.used = capacity, slots, 0, 0, 0
    memset(index_of(self), 0, 8 * slots)
    cdef const Record *entry = <Record *>self.body
    cdef const Record *end = <Record *>(self.body + header.live)
    cdef const Record *ahead = entry
    while entry < end:
        while ahead < end and ahead < entry + 2 * AHEAD:
            prefetch(index_of(self) + scale(ahead.hash, slots))
            ahead = after(ahead)
        enter_last(self, find(self, entry))
        entry = after(entry)
    if self.header_page is not None:
        give_back(self, size, header.size)
    header.size = size
    return 0


cdef void compact(Table self) noexcept nogil:
    cdef i64 at = self.header.first, end = 0, size
    while end < self.header.live < self.header.end:
        size = size_of(<Record *>(self.body + at))
        if not (<Record *>(self.body + at)).key & ABSENT:
            if at != end:
                memmove(self.body + end, self.body + at, size)
            end += size
        at += size


cdef inline bint remap(Table self, i64 size) noexcept nogil:
    if size == self.mapped:
        return True
    cdef void *body = mremap(self.body, self.mapped, size, MREMAP_MAYMOVE)
    if body != MAP_FAILED:
        self.body, self.mapped = <char *>body, size
    return body != MAP_FAILED


cdef int grow(Table self, i64 size) noexcept nogil:
    """The pages are taken now, while a shortage is an error and not yet a signal. In steps, as others take some too."""
    cdef Header *header = self.header
    cdef i64 at = header.size, step
    cdef char *body
    if self.header_page is None:
        if (body := <char *>realloc(self.body, size)) != NULL:
            self.body = body
        return 0 if body else ENOMEM
    if size > header.largest:
        return EFBIG
    if not remap(self, size):
        return ENOMEM
    while at < size and (size <= SMALL or size - at + header.spare <= available()):
        step = min(size - at, <i64>HUGE_PAGE)
        if madvise(self.body + at, step, MADV_POPULATE_WRITE):
            if errno != EINVAL:
                break
            memset(self.body + at, 0, step)  # before Linux 5.14
        at += step
    if at < size:
        give_back(self, header.size, size)
    return 0 if at == size else ENOMEM


cdef void give_back(Table self, i64 start, i64 end) noexcept nogil:
    """The end of a shared body."""
    if start < end:
        madvise(self.body + start, end - start, MADV_REMOVE)
        remap(self, start)
