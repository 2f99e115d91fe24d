from osc_rdma._core.target cimport Target
from osc_rdma._diagnosis.checker cimport Scope
from osc_rdma._diagnosis.ledger cimport Ledger
from osc_rdma._diagnosis.sites cimport Site
from osc_rdma._system.atomics cimport i64


cdef struct Exposure:
    # An active epoch, at its target.
    i64 first      # no access of it precedes this position of the ledger
    i64 site       # of the call that began it
    int assertion


cdef class EpochChecks:
    cdef Scope scope
    cdef Ledger own
    cdef Exposure fence, posted
    cdef i64 next_first  # of the fence epoch that is about to begin

    cdef int locked(self, Target target, bint is_exclusive, int assertion) except -1
    cdef int unlocking(self, Target target) except -1
    cdef int locked_all(self, int assertion) except -1
    cdef int unlocking_all(self) except -1
    cdef int fencing(self) except -1
    cdef int fenced(self, i64 number, int assertion) except -1
    cdef int post(self, tuple origins, int assertion) except -1
    cdef int start(self, tuple targets, int assertion) except -1
    cdef int waited(self) except -1
    cdef Site opening(self)
    cdef object review(self, Exposure exposure, i64 epoch)
