"""The accesses of a dict that take many keys. Those are a list, or a packed array of 64-bit integers.

The records first go into a private table, which combines repeated keys and finds every mistake before anything is
written. Its entries are then sorted by owner, and sent in rounds of one call to each.
"""

cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from cpython.list cimport PyList_GET_ITEM
from libc.string cimport memcpy

from osc_rdma._data.batch cimport Batch, Group, enter, sort_entry
from osc_rdma._data.dict.dict_keys cimport Keys, owner_of
from osc_rdma._data.dict.shards cimport Call, check, first_answered, first_asked, new_call
from osc_rdma._data.dict.single_keys cimport Entries
from osc_rdma._datatypes.layout cimport OP_REPLACE, Operator, copy
from osc_rdma._memory.hash_table cimport Table
from osc_rdma._memory.table_format cimport (
    ABSENT, COMBINE, LOOK_UP, SET_DEFAULT, STORE, Order, Outcome, Record, after, end_of, extend, size_of, value_of,
    whole_words,
)
from osc_rdma._system.atomics cimport i64, prefetch

import numpy as np

cnp.import_array()

cdef enum:
    BLOCK = 256       # keys that are encoded at a time
    AHEAD = 16        # objects that are prefetched
    EXPECTED = 8192   # distinct keys, at most, for which a private table has room from the start
    REQUEST = 262144  # bytes, past which a call takes no more records: its shard is locked for all of them


def update(Entries entries not None, items):
    cdef Table table = Table()
    cdef Call call = new_call(entries._shards.domain.rank, STORE, False)
    for key, value in items:
        entries.append(&call.request, key, value)
        run_privately(table, call)
    send(entries, table, call, None, None)


def accumulate(Entries entries not None, keys, cnp.ndarray values not None, tuple operator):
    """`values` has one axis, as long as `keys`."""
    cdef Call call = new_call(entries._shards.domain.rank, STORE if operator[0] == OP_REPLACE else COMBINE, False)
    (<Order *>call.request.data).operator = Operator(operator[0], operator[1], 0)
    send(entries, combine(entries._keys, call, keys, values, NULL), call, None, None)


def take(Entries entries not None, keys, cnp.ndarray values not None, cnp.ndarray found not None):
    """Fill the two packed arrays at each key's first place, and return those places for all keys."""
    cdef cnp.ndarray places = np.arange(len(values), dtype=np.int64)
    cdef Call call = new_call(entries._shards.domain.rank, SET_DEFAULT, True)
    cdef Table table = combine(entries._keys, call, keys, places, <i64 *>cnp.PyArray_DATA(places))
    send(entries, table, new_call(0, LOOK_UP, True), values, found)
    return places


cdef int run_privately(Table table, Call call) except -1:
    """The request is then empty again."""
    call.answer.size = sizeof(Outcome)
    table.execute(&call.request, &call.answer)
    call.request.size = sizeof(Order)
    return check(call)


cdef Table combine(Keys encoder, Call call, keys, cnp.ndarray values, i64 *answers):
    """Without `answers`, the keys are to be stored."""
    cdef Table table = Table(min(len(values), <i64>EXPECTED))
    cdef i64 count = len(values), size = cnp.PyArray_ITEMSIZE(values), stride = cnp.PyArray_STRIDE(values, 0), start, at
    cdef const char *value = cnp.PyArray_BYTES(values)
    cdef list objects = keys if type(keys) is list else None
    cdef const i64 *integers = <i64 *>cnp.PyArray_DATA(keys) if objects is None else NULL
    cdef bint is_unsigned = objects is None and cnp.PyArray_ISUNSIGNED(keys)
    cdef Record *record
    for start in range(0, count, BLOCK):
        for at in range(start, min(start + BLOCK, count)):
            if objects is None:
                record = encoder.append_integer(&call.request, integers[at], is_unsigned, size, answers == NULL)
            else:
                if at + AHEAD < len(objects):
                    prefetch(PyList_GET_ITEM(objects, at + AHEAD))
                    prefetch(<char *>PyList_GET_ITEM(objects, at + AHEAD) + 56)  # where a string has its text
                record = encoder.append(&call.request, objects[at], size, answers == NULL)
            copy(value_of(record), value + at * stride, size)
        run_privately(table, call)
        record = first_answered(call)
        while record < end_of(&call.answer):
            answers[0], answers, record = (<i64 *>value_of(record))[0], answers + 1, after(record)
        PyErr_CheckSignals()
    return table


cdef Batch sort_by_owner(Table table, int rank, int ranks):
    cdef Batch batch = Batch(table.header.count, 0, ranks, None)
    cdef const Record *record = <Record *>table.body
    cdef i64 at = 0
    while at < table.header.count:
        if not record.key & ABSENT:
            batch.entries[at] = enter(batch, owner_of(record, ranks), <char *>record - table.body)
            at += 1
        record = after(record)
    batch.list_groups(rank)
    for at in range(table.header.count):
        sort_entry(&batch.entries[at], batch.counts, batch.offsets)
    return batch


cdef int send(Entries entries, Table table, Call model, cnp.ndarray values, cnp.ndarray found) except -1:
    """All calls have the order of `model`."""
    cdef Batch batch = sort_by_owner(table, entries._shards.domain.rank, entries._shards.domain.size)
    cdef i64 answer_size = 0 if values is None else sizeof(Record) + whole_words(cnp.PyArray_ITEMSIZE(values))
    cdef list calls = [None]
    cdef int at
    while calls:
        calls = [next_call(table, batch, &batch.groups[at], model, answer_size)
                 for at in range(batch.owners) if batch.groups[at].count]
        entries._shards.call_all(calls)
        for call in () if values is None else calls:
            place_answers(call, values, found)
    return 0


cdef Call next_call(Table table, Batch batch, Group *group, Call model, i64 answer_size):
    """Take its records out of the group."""
    cdef Call call = new_call(group.owner, 0, 0)
    cdef const Record *record
    cdef char *room
    memcpy(call.request.data, model.request.data, sizeof(Order))
    while group.count and call.request.size < REQUEST:
        record = <Record *>(table.body + batch.offsets[group.first])
        prefetch(table.body + batch.offsets[group.first + min(group.count - 1, <i64>AHEAD)])
        if (room := extend(&call.request, size_of(record))) == NULL:
            raise MemoryError
        memcpy(room, record, size_of(record))
        call.room += answer_size
        group.first, group.count = group.first + 1, group.count - 1
    return call


cdef void place_answers(Call call, cnp.ndarray values, cnp.ndarray found) noexcept:
    """The value of each record that was asked for is its place."""
    cdef const Record *asked = first_asked(call)
    cdef const Record *answered = first_answered(call)
    cdef i64 size = cnp.PyArray_ITEMSIZE(values), place
    while asked < end_of(&call.request):
        if not answered.key & ABSENT:
            place = (<i64 *>value_of(asked))[0]
            copy(cnp.PyArray_BYTES(values) + place * size, value_of(answered), size)
            cnp.PyArray_BYTES(found)[place] = True
        asked, answered = after(asked), after(answered)
