# What a hash table is asked, and what it answers. A request is an `Order` and an answer an `Outcome`, each followed by
# records. The table keeps its entries as such records too. All parts are padded with zeros to a multiple of 8 bytes.

from libc.stdint cimport int32_t, uint32_t, uint64_t
from libc.stdlib cimport realloc

from osc_rdma._datatypes.layout cimport Operator
from osc_rdma._system.atomics cimport i64

cdef enum Verb:
    # For each record of the request. The first three answer each with a record that has no key, and no value unless
    # `number` is true.
    LOOK_UP
    SET_DEFAULT
    REMOVE
    STORE
    COMBINE      # by the order's operator. A new key takes the value as it is
    # Without records:
    LIST         # answer all entries, with their values if `number` is true
    TAKE_OLDEST  # remove and answer half of the entries, rounded up; or fewer, once they are past `number` bytes
    CLEAR
    ADD          # `number` to the table's `word`
    MARK         # make `number` the table's `mark`, unless that is set
    VERBS

cdef enum:  # the bits of a record's `key`
    KEY_KINDS = 7  # the client's own. Keys of different kinds differ
    ABSENT = 8     # in a table: it has been removed. In an answer: it was not found
    KEY_SHIFT = 4  # from here on, its bytes


cdef struct Record:
    # Followed by its key, and then its value.
    uint64_t hash
    uint32_t key, value_size


cdef struct Order:
    int32_t verb
    Operator operator
    i64 number


cdef struct Outcome:
    i64 size   # of the whole answer
    i64 error  # 0; the system's number; or -1 less the rank that has died amid a change of the table
    i64 count, word, mark  # of the table, afterwards


cdef struct Bytes:
    # All zeros is empty. Its user frees `data`.
    char *data
    i64 size, capacity


cdef inline char *extend(Bytes *buffer, i64 size) noexcept nogil:
    """Return the new bytes, or null if there is no memory."""
    cdef i64 capacity = buffer.size + size + buffer.size // 2 + 192
    cdef char *data
    if buffer.size + size > buffer.capacity:
        if (data := <char *>realloc(buffer.data, capacity)) == NULL:
            return NULL
        buffer.data, buffer.capacity = data, capacity
    buffer.size += size
    return buffer.data + buffer.size - size


cdef inline i64 whole_words(i64 size) noexcept nogil:
    return (size + 7) & -8


cdef inline char *value_of(const Record *record) noexcept nogil:
    return <char *>(record + 1) + whole_words(record.key >> KEY_SHIFT)


cdef inline Record *after(const Record *record) noexcept nogil:
    return <Record *>(value_of(record) + whole_words(record.value_size))


cdef inline i64 size_of(const Record *record) noexcept nogil:
    return <char *>after(record) - <char *>record


cdef inline Record *end_of(const Bytes *buffer) noexcept nogil:
    return <Record *>(buffer.data + buffer.size)
