from osc_rdma._core.domain cimport Domain
from osc_rdma._diagnosis.races.accesses cimport Access, Clock
from osc_rdma._diagnosis.races.ledger cimport Ledger
from osc_rdma._diagnosis.races.stores cimport Snapshot
from osc_rdma._system.atomics cimport i64

cdef Clock clock
cdef i64 operations  # that this process has begun
cdef i64 events      # its synchronisations


cdef class Board:
    cdef readonly Domain domain
    cdef Domain ledgers
    cdef readonly object races
    cdef readonly dict ranks  # by rank in the job; empty if some are of another job
    cdef dict opened          # ledgers, by rank
    cdef Ledger own

    cdef i64 low, high        # the addresses that it may expose
    cdef bint is_viewed       # the program can reach that memory itself
    cdef bint is_shared       # so can the operations of another domain
    cdef Snapshot snapshot    # or None
    cdef int since            # the stamp of the stores since the last synchronisation
    cdef list views           # that `tomemory` has given since then, each with its site and its stamp

    cdef Ledger ledger(self, int rank)
    cdef int take_snapshots(self, i64 size) except -1
    cdef void describe(self, Access *access, int use, i64 site) noexcept
    cdef int enter(self, const Access *access) except -1
    cdef int release(self, int rank, i64 slot) except -1
    cdef int acquire(self, int rank, i64 slot) except -1


cdef int tick() noexcept
cpdef int begin_event(bint judges=*) except -1
cpdef int end_event() except -1
cpdef int give_up(str reason) except -1
cdef int review_own() except -1
