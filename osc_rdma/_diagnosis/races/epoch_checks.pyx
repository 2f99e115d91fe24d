"""Checks of a window's epochs: its assertions, and the accesses of each active epoch, which its target reviews.

All operations of one active epoch are unfinished together, even if they are far apart in time.
"""

import functools

cimport cython

from osc_rdma._core.domain cimport Domain, peer_of
from osc_rdma._core.sync cimport pscw
from osc_rdma._core.sync.remote_counters cimport read
from osc_rdma._core.target cimport Peer
from osc_rdma._diagnosis.races.accesses cimport EXPOSED, Access, Accesses, writes
from osc_rdma._diagnosis.races.checker cimport Checker, Scope, wait_until
from osc_rdma._diagnosis.races.ledger cimport Ledger
from osc_rdma._diagnosis.sites cimport Site, current_site, delay_for
from osc_rdma._system.atomics cimport i64, now

from mpi4py import MPI

cdef enum:
    STEPS = 4   # in which ranks leave a fence
    PARTS = 10  # of a delay, of which a step is one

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
    cdef Ledger own
    cdef Exposure fence, posted
    cdef i64 next_first  # of the fence epoch that is about to begin

    def __init__(self, Scope scope not None):
        self.scope, self.own, scope.is_window = scope, Ledger(scope.ledgers, scope.domain.rank), True

    def locked(self, Peer peer not None, bint is_exclusive, int assertion):
        cdef Checker checker = self.scope.checkers[peer.rank]
        self.scope.lock = current_site()
        checker.begin_hold(self.scope.lock, is_exclusive, assertion & NOCHECK)

    def unlocking(self, Peer peer not None):
        (<Checker>self.scope.checkers[peer.rank]).end_hold()

    def locked_all(self, int assertion):
        """Each target's hold begins with the first operation on it."""
        self.scope.lock = self.scope.lock_all = current_site()
        self.scope.is_all_unchecked = assertion & NOCHECK

    def unlocking_all(self):
        while self.scope.under_all:
            (<Checker>self.scope.under_all.pop()).end_hold()
        self.scope.lock_all = None

    def fencing(self):
        self.next_first = self.own.length()

    def fenced(self, i64 number, int assertion):
        cdef Scope scope = self.scope
        cdef Site site = current_site()
        self.leave_in_steps(site)
        found = self.review(self.fence, scope.fence) if scope.fence else None
        if scope.fenced is not None:
            found = scope.domain.rank, "begins an operation", scope.fenced.key
        if found and assertion & NOPRECEDE:
            heading = "MODE_NOPRECEDE is false: the fence completes an operation"
            scope.races.misuse(heading, found, (scope.domain.rank, "asserts it", site.key))
        scope.fence, scope.fenced, scope.lock = number % 0x7fffffff + 1, None, None
        self.fence = Exposure(self.next_first, site.key, assertion)

    cdef int leave_in_steps(self, Site site) except -1:
        """A store is seen only if it follows the start of the operation that it meets. So the ranks go on in steps."""
        cdef i64 delay = delay_for(site), step = self.scope.domain.rank % STEPS
        if site.uses > 1:  # for an origin whose rank is higher than its target's
            step = STEPS - 1 - step
        return wait_until(self.scope.domain, now() + delay // PARTS * step) if delay else 0

    def post(self, tuple origins not None, int assertion):
        """Even with MODE_NOCHECK a post is sent, and has arrived when this returns."""
        cdef Domain domain = self.scope.domain
        cdef Site site = current_site()
        cdef i64 delay = delay_for(site) // 2
        cdef int rank
        self.posted = Exposure(self.own.length(), site.key, assertion)
        self.own.set_unchecked_post(site.key if assertion & NOCHECK else 0)
        if assertion & NOCHECK:
            wait_until(domain, now() + delay)  # for a `Start` that doesn't truly wait for this
        pscw.post(domain, origins)
        for rank in origins if assertion & NOCHECK else ():
            read(peer_of(domain, rank).control, pscw.post_word(domain.rank))
        if delay:
            wait_until(domain, now() + delay // 2)  # so that this rank's stores follow the start of operations

    def start(self, tuple targets not None, int assertion):
        cdef Domain domain = self.scope.domain
        cdef Site site = current_site()
        cdef Checker checker
        cdef int rank
        own = peer_of(domain, domain.rank).control
        early = [rank for rank in targets if not read(own, pscw.post_word(rank)) & pscw.post_bit(rank)]
        pscw.start(domain, targets)
        for rank in targets:
            checker = self.scope.for_peer(peer_of(domain, rank))
            post = checker.ledger.unchecked_post()
            if bool(post) != bool(assertion & NOCHECK):
                heading = "MODE_NOCHECK is false: only one of a Post and its Start has it"
            elif post and rank in early:
                heading = "MODE_NOCHECK is false: a Start comes before its Post"
            else:
                continue
            self.scope.races.misuse(heading, (rank, "posts", post), (domain.rank, "starts", site.key))

    def waited(self):
        self.review(self.posted, EXPOSED)

    cdef object review(self, Exposure exposure, i64 epoch):
        """Report the epoch's conflicts here. Return one of its accesses, as `misuse` takes it, or None."""
        cdef Accesses accesses = Accesses.__new__(Accesses)
        cdef Access *access
        cdef i64 index, kept = 0
        cdef int rank = self.scope.domain.rank
        self.own.add_entries(exposure.first, self.own.length(), accesses, False)
        for index in range(accesses.count):
            access = &accesses.items[index]
            if access.epoch != epoch:
                continue
            if exposure.assertion & NOPUT and writes(access):
                self.scope.races.misuse("MODE_NOPUT is false: the window is written in that epoch",
                                        (rank, "asserts it", exposure.site), (access.rank, "writes", access.site))
            access.is_own = True
            accesses.items[kept] = access[0]
            kept += 1
        accesses.count = kept
        if kept > 1:
            accesses.find_conflicts(functools.partial(self.scope.races.conflict, rank))
        return (accesses.items.rank, "begins an operation", accesses.items.site) if kept else None
