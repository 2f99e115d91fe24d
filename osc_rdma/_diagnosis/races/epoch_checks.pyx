"""A window's epochs: the order that its locks, posts and completes give, and whether its assertions are true."""

cimport cython
from libc.string cimport memcmp, memset

from osc_rdma._core.domain cimport Domain, peer_of
from osc_rdma._core.sync cimport pscw
from osc_rdma._core.target cimport Peer
from osc_rdma._diagnosis.races cimport order
from osc_rdma._diagnosis.races.accesses cimport Access, Accesses, Clock, writes
from osc_rdma._diagnosis.races.checker cimport Checker, Scope
from osc_rdma._diagnosis.races.ledger cimport (
    ALL_UNLOCKS, ANY_UNLOCKS, COMPLETED, EXCLUSIVE_UNLOCKS, EXPOSURES, POSTED, SHARED_UNLOCKS,
)
from osc_rdma._diagnosis.races.order cimport Board
from osc_rdma._diagnosis.sites cimport Site, current_site
from osc_rdma._system.atomics cimport i64

from mpi4py import MPI

from osc_rdma._diagnosis.races import unseen

cdef int NOCHECK = MPI.MODE_NOCHECK, NOPUT = MPI.MODE_NOPUT, NOPRECEDE = MPI.MODE_NOPRECEDE


cdef struct Exposure:
    # An active epoch, at its target.
    i64 first  # no access of it precedes this position of the ledger
    i64 site   # of the call that began it
    int assertion


@cython.final
cdef class EpochChecks:
    """`Epochs` calls each method before or after its own step, as the name says; `post` and `start` in its place."""

    cdef Scope scope
    cdef Board board
    cdef Exposure fence, posted
    cdef i64 next_first  # of the fence epoch that is about to begin
    cdef Clock posts     # its first time counts them

    def __init__(self, Scope scope not None):
        self.scope, self.board, scope.is_window = scope, scope.board, True

    def locked(self, Peer peer not None, bint is_exclusive, int assertion):
        cdef Checker checker = self.scope.checkers[peer.rank]
        cdef i64[2] unlocks = [EXCLUSIVE_UNLOCKS, SHARED_UNLOCKS]
        if not assertion & NOCHECK:
            order.begin_event()
            checker.ledger.acquire(unlocks, 1 + is_exclusive, &order.clock)
            if is_exclusive:
                self.board.acquire(0, ALL_UNLOCKS)
            order.end_event()
        self.scope.lock = current_site()
        checker.begin_hold(self.scope.lock, is_exclusive, assertion & NOCHECK != 0)

    def unlocking(self, Peer peer not None):
        cdef Checker checker = self.scope.checkers[peer.rank]
        checker.end_hold()
        if not peer.unchecked:
            checker.complete_all(False)
            order.begin_event()
            self.board.release(peer.rank, EXCLUSIVE_UNLOCKS if peer.holds_alone else SHARED_UNLOCKS)
            if peer.holds_alone:
                self.board.release(0, ANY_UNLOCKS)
            order.end_event()

    def locked_all(self, int assertion):
        """Each target's hold begins with the first operation on it."""
        if not assertion & NOCHECK:
            order.begin_event()
            self.board.acquire(0, ANY_UNLOCKS)
            order.end_event()
        self.scope.lock = self.scope.lock_all = current_site()
        self.scope.is_all_unchecked = assertion & NOCHECK != 0

    def unlocking_all(self):
        while self.scope.under_all:
            (<Checker>self.scope.under_all.pop()).end_hold()
        self.scope.lock_all = None
        if not self.scope.is_all_unchecked:
            self.scope.domain.complete_all(False)
            order.begin_event()
            self.board.release(0, ALL_UNLOCKS)
            order.end_event()

    def fencing(self):
        self.next_first = self.board.own.length()

    def fenced(self, i64 number, int assertion):
        cdef Scope scope = self.scope
        cdef Site site = current_site()
        cdef bint is_asked = scope.fence and (self.fence.assertion & NOPUT or assertion & NOPRECEDE)
        found = self.review(self.fence, scope.fence) if is_asked else None
        if scope.fenced is not None and assertion & NOPRECEDE:
            found = scope.domain.rank, "begins an operation", scope.fenced.key
        if found and assertion & NOPRECEDE:
            heading = "MODE_NOPRECEDE is false: the fence completes an operation"
            self.board.races.misuse(heading, found, (scope.domain.rank, "asserts it", site.key))
        scope.fence, scope.fenced, scope.lock = number % 0x7fffffff + 1, None, None
        self.fence = Exposure(self.next_first, site.key, assertion)

    def post(self, tuple origins not None, int assertion):
        """Even with MODE_NOCHECK a post is sent."""
        cdef Domain domain = self.scope.domain
        cdef Site site = current_site()
        self.posted = Exposure(self.board.own.length(), site.key, assertion)
        self.posts.times[0] += 1
        self.board.own.set_unchecked_post(site.key if assertion & NOCHECK else 0)
        self.board.own.release(EXPOSURES, &self.posts)
        order.begin_event()
        self.board.release(domain.rank, POSTED)
        order.end_event()
        pscw.post(domain, origins)

    def start(self, tuple targets not None, int assertion):
        cdef Domain domain = self.scope.domain
        cdef Checker checker
        cdef Clock known, found
        cdef i64 exposures = EXPOSURES
        cdef int rank
        pscw.start(domain, targets)
        order.begin_event()
        for rank in targets:
            checker, known = self.scope.for_peer(peer_of(domain, rank)), order.clock
            memset(&found, 0, sizeof(Clock))
            checker.ledger.acquire(&exposures, 1, &found)
            checker.exposure, post = -found.times[0], checker.ledger.unchecked_post()
            self.board.acquire(rank, POSTED)
            if bool(post) != bool(assertion & NOCHECK):
                heading = "MODE_NOCHECK is false: only one of a Post and its Start has it"
            elif post and memcmp(&known, &order.clock, sizeof(Clock)) and not unseen.reason():
                heading = "MODE_NOCHECK is false: nothing orders a Post before its Start"
            else:
                continue
            self.board.races.misuse(heading, (rank, "posts", post), (domain.rank, "starts", current_site().key))
        order.end_event()

    def waited(self):
        order.begin_event()
        self.board.acquire(self.scope.domain.rank, COMPLETED)
        order.end_event()
        if self.posted.assertion & NOPUT:
            self.review(self.posted, -self.posts.times[0])

    cdef object review(self, Exposure exposure, i64 epoch):
        """Return one of the epoch's accesses here, as `misuse` takes it, or None."""
        cdef Accesses accesses = self.board.own.entries(exposure.first, self.board.own.length())
        cdef Access *access
        cdef i64 index
        found, asserts = None, (self.scope.domain.rank, "asserts it", exposure.site)
        for index in range(accesses.count):
            access = &accesses.items[index]
            if access.epoch == epoch:
                found = access.rank, "begins an operation", access.site
                if exposure.assertion & NOPUT and writes(access):
                    heading = "MODE_NOPUT is false: the window is written in that epoch"
                    self.board.races.misuse(heading, asserts, (access.rank, "writes", access.site))
        return found
