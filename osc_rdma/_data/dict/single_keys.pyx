"""The accesses of a dict that are one call to one shard, and its values as bytes."""

import pickle

cimport cython
from libc.string cimport memcpy

from osc_rdma._data.dict.dict_keys cimport key_of, owner_of
from osc_rdma._data.dict.shards cimport Call, first_answered, first_asked, new_call
from osc_rdma._memory.table_format cimport (
    ABSENT, LIST, LOOK_UP, REMOVE, SET_DEFAULT, STORE, TAKE_OLDEST, after, end_of, value_of,
)
from osc_rdma._system.atomics cimport i64
from osc_rdma._system.package_lock cimport package_lock

import numpy as np

cdef extern from "numpy/arrayobject.h":
    object PyArray_Scalar(void *data, cnp.dtype dtype, void *base)

cnp.import_array()

cdef enum:
    ROOM = 32760  # bytes, for an answer of unknown size: the most that a link takes as a small transfer

cdef object dumps = pickle.dumps, loads = pickle.loads, PROTOCOL = pickle.HIGHEST_PROTOCOL, as_array = np.asarray
cdef object MISSING = object()


cdef class Entries:
    def __init__(self, Shards shards not None, Keys keys not None, cnp.dtype dtype=None, int home=-1):
        self._shards, self._keys, self._dtype, self.home = shards, keys, dtype, home

    def __getitem__(self, key):
        return found(key, access(self, LOOK_UP, key, None, True), MISSING)

    def __setitem__(self, key, value):
        access(self, STORE, key, value, False)

    def __delitem__(self, key):
        found(key, access(self, REMOVE, key, None, False), MISSING)

    def __contains__(self, key):
        return access(self, LOOK_UP, key, None, False) is not MISSING

    @cython.binding(True)
    def get(self, key, default=None):
        """A copy of the key's value, or `default`."""
        return found(key, access(self, LOOK_UP, key, None, True), default)

    @cython.binding(True)
    def setdefault(self, key, default=None):
        """Store `default` unless the key is there, and return a copy of its value. All ranks get the same one."""
        return access(self, SET_DEFAULT, key, default, True)

    @cython.binding(True)
    def pop(self, key, default=MISSING):
        """Remove the key, and return its value, which only one rank gets; or else `default`, if that is given."""
        return found(key, access(self, REMOVE, key, None, True), default)

    def _list(self, int rank, bint with_values):
        """A shard's keys or items at one moment."""
        return listed(self, new_call(rank, LIST, with_values), with_values)

    def _take_oldest(self, int rank, i64 size):
        """Remove the older half of a shard's items; or fewer, once they are past that many bytes."""
        return listed(self, new_call(rank, TAKE_OLDEST, size), True)

    cdef Record *append(self, Bytes *to, key, value) except NULL:
        cdef const void *data
        cdef i64 size
        if self._dtype is None:
            value = dumps(value, PROTOCOL)
            data, size = <char *><bytes>value, len(<bytes>value)
        else:
            if value is None or cnp.PyArray_NDIM(value := as_array(value, self._dtype)):
                raise TypeError(f"a value must be one number of the dict's value_dtype, {self._dtype}")
            data, size = cnp.PyArray_DATA(value), cnp.PyArray_ITEMSIZE(value)
        cdef Record *record = self._keys.append(to, key, size, True)
        memcpy(value_of(record), data, size)
        return record


cdef inline object found(key, value, default):
    if value is MISSING and default is MISSING:
        raise KeyError(key)
    return default if value is MISSING else value


cdef inline object value_in(Entries self, const Record *record):
    if self._dtype is None:
        return loads(value_of(record)[:record.value_size])
    return PyArray_Scalar(value_of(record), self._dtype, NULL)


cdef object access(Entries self, int verb, key, value, bint wants_value):
    """Return MISSING if the key was not found."""
    cdef Call call
    with cython.critical_section(package_lock):
        if self._shards is None:
            raise TypeError("the dict has not been made: its __init__ must run")
        call = new_call(self.home, verb, wants_value)
        if verb == STORE or verb == SET_DEFAULT:
            self.append(&call.request, key, value)
        else:
            self._keys.append(&call.request, key, 0, False)
        if self.home < 0:
            call.rank = owner_of(first_asked(call), self._shards.domain.size)
        call.room = ROOM if wants_value and self._dtype is None else 128
        self._shards.call(call)
    if verb != STORE and first_answered(call).key & ABSENT:
        return MISSING
    return value_in(self, first_answered(call)) if wants_value else None


cdef list listed(Entries self, Call call, bint with_values):
    cdef list items = []
    call.room = ROOM
    with cython.critical_section(package_lock):
        self._shards.call(call)
    cdef const Record *record = first_answered(call)
    while record < end_of(&call.answer):
        items.append((key_of(record), value_in(self, record)) if with_values else key_of(record))
        record = after(record)
    return items
