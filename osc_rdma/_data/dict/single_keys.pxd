cimport numpy as cnp

from osc_rdma._data.dict.dict_keys cimport Keys
from osc_rdma._data.dict.shards cimport Shards
from osc_rdma._memory.table_format cimport Bytes, Record


cdef class Entries:
    cdef readonly Shards _shards
    cdef readonly Keys _keys
    cdef readonly cnp.dtype _dtype  # None if the values are pickled
    cdef int home                   # the rank that holds all keys; or -1, if their hashes say which

    cdef Record *append(self, Bytes *to, key, value) except NULL
