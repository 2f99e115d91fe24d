"""Checks of a window's epochs: its assertions, and the accesses of each active epoch, which its target reviews.

All operations of one active epoch are unfinished together, even if they are far apart in time.
"""

import functools

cimport cython

from osc_rdma._core cimport pscw
from osc_rdma._core.domain cimport Domain, target_of
from osc_rdma._core.words cimport read
from osc_rdma._diagnosis.accesses cimport EXPOSED, Access, Accesses, writes
from osc_rdma._diagnosis.checker cimport Checker, wait_until
from osc_rdma._diagnosis.sites cimport current_site, delay_for
from osc_rdma._system.atomics cimport now

from mpi4py import MPI

cdef enum:
    STEPS = 4   # in which ranks leave a fence
    PARTS = 10  # of a delay, of which a step is one

cdef int NOCHECK = MPI.MODE_NOCHECK, NOPUT = MPI.MODE_NOPUT, NOPRECEDE = MPI.MODE_NOPRECEDE


@cython.final
cdef class EpochChecks:
    def __init__(self, Scope scope not None):
        self.scope, self.own, scope.is_window = scope, Ledger(scope.ledgers, scope.domain.rank), True

    cdef int locked(self, Target target, bint is_exclusive, int assertion) except -1:
        cdef Checker checker = self.scope.checkers[target.rank]
        self.scope.lock = current_site()
        return checker.begin_hold(self.scope.lock, is_exclusive, assertion & NOCHECK)

    cdef int unlocking(self, Target target) except -1:
        return (<Checker>self.scope.checkers[target.rank]).end_hold()

    cdef int locked_all(self, int assertion) except -1:
        """Each target's hold begins with the first operation on it."""
        self.scope.lock = self.scope.lock_all = current_site()
        self.scope.is_all_unchecked = assertion & NOCHECK
        return 0

    cdef int unlocking_all(self) except -1:
        while self.scope.under_all:
            (<Checker>self.scope.under_all.pop()).end_hold()
        self.scope.lock_all = None
        return 0

    cdef int fencing(self) except -1:
        self.next_first = self.own.length()
        return 0

    cdef int fenced(self, i64 number, int assertion) except -1:
        cdef Scope scope = self.scope
        cdef Site site = self.opening()
        found = self.review(self.fence, scope.fence) if scope.fence else None
        if scope.fenced is not None:
            found = scope.domain.rank, "begins an operation", scope.fenced.key
        if found and assertion & NOPRECEDE:
            heading = "MODE_NOPRECEDE is false: the fence completes an operation"
            scope.races.misuse(heading, found, (scope.domain.rank, "asserts it", site.key))
        scope.fence, scope.fenced, scope.lock = number % 0x7fffffff + 1, None, None
        self.fence = Exposure(self.next_first, site.key, assertion)
        return 0

    cdef Site opening(self):
        """A store is seen only if it follows the start of the operation that it meets. So the ranks go on in steps."""
        cdef Site site = current_site()
        cdef i64 delay = delay_for(site), rank = self.scope.domain.rank
        if delay:
            wait_until(self.scope.domain, now() + delay // PARTS * ((rank if site.uses == 1 else ~rank) & STEPS - 1))
        return site

    cdef int post(self, tuple origins, int assertion) except -1:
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
            read(target_of(domain, rank).control, pscw.post_word(domain.rank))
        return wait_until(domain, now() + delay // 2) if delay else 0  # as in `opening`

    cdef int start(self, tuple targets, int assertion) except -1:
        cdef Domain domain = self.scope.domain
        cdef Site site = current_site()
        cdef Checker checker
        cdef int rank
        own = target_of(domain, domain.rank).control
        early = [rank for rank in targets if not read(own, pscw.post_word(rank)) & pscw.post_bit(rank)]
        pscw.start(domain, targets)
        for rank in targets:
            checker = self.scope.for_target(target_of(domain, rank))
            post = checker.ledger.unchecked_post()
            if bool(post) != bool(assertion & NOCHECK):
                heading = "MODE_NOCHECK is false: only one of a Post and its Start has it"
            elif post and rank in early:
                heading = "MODE_NOCHECK is false: a Start comes before its Post"
            else:
                continue
            self.scope.races.misuse(heading, (rank, "posts", post), (domain.rank, "starts", site.key))
        return 0

    cdef int waited(self) except -1:
        self.review(self.posted, EXPOSED)
        return 0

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
