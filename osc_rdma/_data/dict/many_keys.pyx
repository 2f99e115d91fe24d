"""The accesses of a dict that take many keys. Those are a list, or a packed array of 64-bit integers.

The keys first become records in which repeated ones are combined, and every mistake is found before anything is
written. The records are then sorted by owner, and sent in rounds of one call to each.

A list goes through a private table. Integers have a plainer and smaller one, which is sent whenever it is full.
"""

cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from cpython.list cimport PyList_GET_ITEM
from libc.string cimport memcpy

from osc_rdma._data.batch cimport Batch, Group, enter, sort_entry
from osc_rdma._data.dict.dict_keys cimport Keys, hash_of_integer, owner_of
from osc_rdma._data.dict.shards cimport Call, check, first_answered, first_asked, new_call
from osc_rdma._data.dict.single_keys cimport Entries
from osc_rdma._datatypes.layout cimport OP_REPLACE, Operator, copy
from osc_rdma._memory.hash_table cimport Table, combine, scale
from osc_rdma._memory.table_format cimport (
    ABSENT, COMBINE, LOOK_UP, SET_DEFAULT, STORE, Order, Outcome, Record, after, end_of, extend, size_of, value_of,
    whole_words,
)
from osc_rdma._system.atomics cimport i64, prefetch

import numpy as np
from mpi4py import MPI

from osc_rdma._system.errors import Error

cnp.import_array()

cdef enum:
    BLOCK = 256         # keys that are encoded at a time
    AHEAD = 16          # objects or records that are prefetched
    EXPECTED = 8192     # distinct keys, at most, for which a private table has room from the start
    INTEGERS = 196608   # distinct ones that are sent at a time, give or take a block
    REQUEST = 262144    # bytes, past which a call takes no more records: its shard is locked for all of them


cdef struct Slot:
    i64 key, value  # where in the request its value lies, or 0


def update(Entries entries not None, items):
    cdef Call call = new_call(0, STORE, False)
    cdef i64 count = 0
    for key, value in items:
        entries.append(&call.request, key, value)
        count += 1
    send(entries, first_asked(call), count, call, None, None)


def accumulate(Entries entries not None, keys, cnp.ndarray values not None, tuple operator):
    """`values` has one axis, as long as `keys`."""
    cdef Call call = new_call(entries._shards.domain.rank, STORE if operator[0] == OP_REPLACE else COMBINE, False)
    (<Order *>call.request.data).operator = Operator(operator[0], operator[1], 0)
    if type(keys) is not list and entries._keys.dtype is not None and len(keys):
        for key in (keys.min(), keys.max()):
            entries._keys.append(&call.request, key, 0, True)
        call.request.size = sizeof(Order)
    send_distinct(entries, call, keys, values, call, None, None)


def take(Entries entries not None, keys, cnp.ndarray values not None, cnp.ndarray found not None):
    """Fill the two packed arrays at one place of each key, and return those places for all keys."""
    places = np.arange(len(values), dtype=np.int64)
    cdef Call call = new_call(entries._shards.domain.rank, SET_DEFAULT, True)
    send_distinct(entries, call, keys, places, new_call(0, LOOK_UP, True), values, found)
    return places


cdef int send_distinct(Entries entries, Call call, keys, cnp.ndarray operands, Call model, cnp.ndarray values,
                       cnp.ndarray found) except -1:
    """The order of `call` combines repeated keys. With SET_DEFAULT, each one's operand becomes that of the first."""
    cdef i64 done = 0, count
    cdef Table table
    if type(keys) is list:
        table = combine_objects(entries._keys, call, keys, operands)
        return send(entries, <Record *>table.body, table.header.count, model, values, found)
    while done < len(keys):
        count = combine_integers(entries._keys, call, keys, operands, &done)
        send(entries, first_asked(call), count, model, values, found)
        call.request.size = sizeof(Order)
    return 0


cdef Table combine_objects(Keys encoder, Call call, list keys, cnp.ndarray operands):
    cdef i64 count = len(operands), size = cnp.PyArray_ITEMSIZE(operands), stride = cnp.PyArray_STRIDE(operands, 0)
    cdef i64 start, at
    cdef Table table = Table(min(count, <i64>EXPECTED))
    cdef char *operand = cnp.PyArray_BYTES(operands)
    cdef i64 *answers = <i64 *>operand
    cdef bint is_stored = (<Order *>call.request.data).verb != SET_DEFAULT
    cdef Record *record
    for start in range(0, count, BLOCK):
        for at in range(start, min(start + BLOCK, count)):
            if at + AHEAD < len(keys):
                prefetch(PyList_GET_ITEM(keys, at + AHEAD))
                prefetch(<char *>PyList_GET_ITEM(keys, at + AHEAD) + 56)  # where a string has its text
            record = encoder.append(&call.request, keys[at], size, is_stored)
            copy(value_of(record), operand + at * stride, size)
        table.execute(&call.request, &call.answer)
        check(call)
        record = first_answered(call)
        while record < end_of(&call.answer):
            answers[0], answers, record = (<i64 *>value_of(record))[0], answers + 1, after(record)
        call.request.size, call.answer.size = sizeof(Order), sizeof(Outcome)
        PyErr_CheckSignals()
    return table


cdef i64 combine_integers(Keys encoder, Call call, cnp.ndarray keys, cnp.ndarray operands, i64 *done) except -1:
    """Add records to the request for the keys from `done`, and advance that. Return how many."""
    cdef i64 end = len(keys), size = cnp.PyArray_ITEMSIZE(operands), stride = cnp.PyArray_STRIDE(operands, 0)
    cdef i64 room = 2 * min(end - done[0], <i64>INTEGERS + BLOCK), count = 0, start, at
    cdef cnp.ndarray memory = np.zeros(2 * room, np.int64)
    cdef Slot *slots = <Slot *>cnp.PyArray_DATA(memory)
    cdef (Slot *)[BLOCK] homes
    cdef Slot *slot
    cdef const i64 *integers = <i64 *>cnp.PyArray_DATA(keys)
    cdef char *operand = cnp.PyArray_BYTES(operands)
    cdef Order order = (<Order *>call.request.data)[0]
    cdef bint is_unsigned = cnp.PyArray_ISUNSIGNED(keys)
    cdef Record *record
    while done[0] < end and count < INTEGERS:
        start, done[0] = done[0], min(done[0] + BLOCK, end)
        for at in range(start, done[0]):
            homes[at - start] = slot = slots + scale(hash_of_integer(encoder, integers[at]), room)
            prefetch(slot)
        for at in range(start, done[0]):
            slot = homes[at - start]
            while slot.key != integers[at] and slot.value:
                slot = slot + 1 if slot + 1 < slots + room else slots
            if not slot.value:
                record = encoder.append_integer(&call.request, integers[at], is_unsigned, size)
                copy(value_of(record), operand + at * stride, size)
                slot[0], count = Slot(integers[at], value_of(record) - call.request.data), count + 1
            elif order.verb == COMBINE:
                combine(order.operator, call.request.data + slot.value, operand + at * stride)
            elif order.verb == STORE:
                copy(call.request.data + slot.value, operand + at * stride, size)
            else:
                memcpy(operand + at * stride, call.request.data + slot.value, sizeof(i64))
        PyErr_CheckSignals()
    return count


cdef int send(Entries entries, const Record *records, i64 count, Call model, cnp.ndarray values,
              cnp.ndarray found) except -1:
    """The records lie one after another. All calls have the order of `model`."""
    cdef i64 answer_size = 0 if values is None else sizeof(Record) + whole_words(cnp.PyArray_ITEMSIZE(values)), at
    cdef int ranks = entries._shards.domain.size
    cdef Batch batch = Batch(count, 0, ranks, None)
    cdef list calls = [None]
    for at in range(count):
        batch.entries[at], records = enter(batch, owner_of(records, ranks), <i64>records), after(records)
    batch.list_groups(entries._shards.domain.rank)
    for at in range(count):
        sort_entry(&batch.entries[at], batch.counts, batch.offsets)
    while calls:
        calls = [next_call(batch, &batch.groups[at], model, answer_size)
                 for at in range(batch.owners) if batch.groups[at].count]
        entries._shards.call_all(calls)
        for call in () if values is None else calls:
            place_answers(call, values, found)
    return 0


cdef Call next_call(Batch batch, Group *group, Call model, i64 answer_size):
    """Take its records out of the group, whose offsets are addresses."""
    cdef Call call = new_call(group.owner, 0, 0)
    cdef const Record *record
    cdef char *room
    memcpy(call.request.data, model.request.data, sizeof(Order))
    while group.count and call.request.size < REQUEST:
        record = <Record *>batch.offsets[group.first]
        prefetch(<Record *>batch.offsets[group.first + min(group.count - 1, <i64>AHEAD)])
        if (room := extend(&call.request, size_of(record))) == NULL:
            raise Error(MPI.ERR_NO_MEM, f"no memory for a message to rank {call.rank}")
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
