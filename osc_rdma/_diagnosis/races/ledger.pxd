from osc_rdma._core.domain cimport Domain
from osc_rdma._core.sync.remote_counters cimport RemoteCounters
from osc_rdma._core.target cimport Peer
from osc_rdma._diagnosis.races.accesses cimport Accesses
from osc_rdma._system.atomics cimport i64
from osc_rdma._transports.endpoint cimport Atomic

cdef enum:
    CAPACITY = 32768  # accesses


cdef class Ledger:
    cdef Domain domain
    cdef Peer peer
    cdef RemoteCounters words

    cdef i64 length(self) except -1
    cdef Atomic begin_length(self)
    cdef bint is_quiet(self, i64 *length) except -1
    cdef i64 enter(self, Accesses accesses) except -1
    cdef int confirm(self, i64 count) except -1
    cdef bint add_entries(self, i64 first, i64 end, Accesses accesses, bint is_patient) except -1
    cdef i64 unchecked_post(self) except -1
    cdef int set_unchecked_post(self, i64 site) except -1
