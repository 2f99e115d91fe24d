from osc_rdma._core.domain cimport Domain
from osc_rdma._core.target cimport Peer
from osc_rdma._diagnosis.races.effects cimport Effects
from osc_rdma._diagnosis.races.ledger cimport Ledger
from osc_rdma._diagnosis.races.operation cimport Operation
from osc_rdma._diagnosis.races.order cimport Board
from osc_rdma._diagnosis.sites cimport Site
from osc_rdma._system.atomics cimport i64
from osc_rdma._system.guard cimport Guard
from osc_rdma._transports.endpoint cimport Endpoint


cdef class Scope:
    cdef Domain domain
    cdef Board board
    cdef dict checkers     # by rank

    # A window's epochs, as epoch_checks.pyx keeps them:
    cdef bint is_window
    cdef i64 fence         # the number of the last one
    cdef Site fenced       # of an operation since then, or None
    cdef Site lock         # of a lock since then, or None
    cdef Site lock_all     # while that is held
    cdef bint is_all_unchecked
    cdef list under_all    # the checkers that have been used under it


cdef class Checker(Endpoint):
    cdef Scope scope
    cdef Peer peer
    cdef Ledger ledger
    cdef Guard guard
    cdef Effects effects
    cdef list held         # operations, oldest first
    cdef i64 held_since    # when the thread of overdue.pyx first saw them, or 0
    cdef Operation hold    # stands for the target's lock, while that is held
    cdef int exposure      # the target's epoch, since the last `Start`

    cdef int begin_hold(self, Site site, bint is_exclusive, bint is_unchecked) except -1
    cdef int end_hold(self) except -1


cdef bint holds_any() noexcept nogil
cdef int release_overdue() except -1
