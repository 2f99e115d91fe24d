"""The steps that a domain's clients `note` to its observer. Each is a method, named for whether it has happened yet."""

cimport cython

from osc_rdma._diagnosis.races cimport order
from osc_rdma._diagnosis.races.checker cimport Checker, Scope
from osc_rdma._diagnosis.races.ledger cimport CALLS, COMPLETED, EXCLUSIVE_UNLOCKS, WRITTEN, slot_for
from osc_rdma._diagnosis.races.order cimport Board
from osc_rdma._diagnosis.sites cimport current_site
from osc_rdma._system.atomics cimport i64

from mpi4py import MPI

from osc_rdma._diagnosis.races import views

cdef enum:  # keys of slots; 0 is for the words of the domain's memory
    FENCES = 1
    COUNTERS = 2


@cython.final
cdef class Steps:
    cdef Scope scope
    cdef Board board

    def __init__(self, Scope scope not None):
        self.scope, self.board = scope, scope.board

    cdef int release(self, ranks, i64 slot) except -1:
        """After the operations on those ranks."""
        cdef int rank
        for rank in ranks:
            if (checker := self.scope.checkers.get(rank)) is not None:
                (<Checker>checker).complete_all(False)
        order.begin_event()
        for rank in ranks:
            self.board.release(rank, slot)
        return order.end_event()

    cdef int acquire(self, ranks, i64 slot, bint judges) except -1:
        order.begin_event(judges)
        for rank in ranks:
            self.board.acquire(rank, slot)
        return order.end_event()

    def fencing(self, i64 count):
        try:
            self.scope.domain.complete_all(False)
            self.release((0,), slot_for(FENCES, count))
        except MPI.Exception:  # a rank is lost, which the fence must find for itself
            pass

    def fenced(self, i64 count):
        self.acquire((0,), slot_for(FENCES, count), False)

    def notifying(self, int rank, i64 offset):
        self.release((rank,), slot_for(COUNTERS, offset // 8))

    def notified(self, i64 offset):
        self.acquire((self.scope.domain.rank,), slot_for(COUNTERS, offset // 8), True)

    def awaited_by_stream(self):
        order.give_up("a GPU's stream waits for a notification")

    def completing(self, tuple targets):
        self.release(targets, COMPLETED)

    def releasing_mutex(self):
        self.release((0,), EXCLUSIVE_UNLOCKS)

    def acquired_mutex(self):
        self.acquire((0,), EXCLUSIVE_UNLOCKS, True)

    def calling(self, list ranks):
        self.release(ranks, CALLS)

    def called(self, list ranks):
        self.acquire(ranks, CALLS, False)

    def synced(self):
        """The program may be polling its memory, and so have seen any write."""
        self.acquire((self.scope.domain.rank,), WRITTEN, False)

    def viewed(self, memory):
        """`memory` is the buffer that the program gets, or None for a bare address."""
        cdef Board board = self.board
        cdef i64 site = current_site().key
        board.is_viewed = True
        if self.scope.domain.spec.flavor != MPI.WIN_FLAVOR_DYNAMIC:
            board.take_snapshots(board.high - board.low)
            if memory is not None and len(memory) and len(board.views) < 16 and views.may_read(site):
                board.views.append((memory, site, order.tick()))

    def shared(self):
        order.give_up("Shared_query lets ranks load and store each other's memory")

    def watched(self, array):
        """Return the array that is to stand for a block, which lies at the start of this rank's memory."""
        self.board.take_snapshots(array.nbytes)
        return views.watched(array)
