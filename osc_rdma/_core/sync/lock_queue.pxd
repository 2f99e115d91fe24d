from osc_rdma._core.sync.remote_counters cimport RemoteCounters
from osc_rdma._system.atomics cimport i64


cdef struct Role:
    # How one kind of caller uses a lock word.
    i64 hold       # what it adds to `state` to hold the lock word
    i64 conflicts  # the bits of `state` that count the holders who keep it out
    i64 mark       # what it adds to `state` while it waits
    i64 yields_to  # the bits of `state` that count the waiters whom it queues behind
    i64 ticket     # what it adds to `arrivals`, and later to `departures`


cdef Role reader       # shares a lock word with readers
cdef Role writer       # with nobody
cdef Role host_writer  # with its own kind, but not with readers


cdef class LockRequest:
    cdef list places
    cdef dict met
    cdef bint hurried

    cdef int add_lock_word(self, RemoteCounters words, i64 lock_word, const Role *role) except -1
    cdef bint attempt(self) except -1
    cdef int wait(self) except -1
    cdef int acquire(self, bint attempted, list unreleased) except -1
    cdef int give_up(self, list unreleased) except -1
