"""What is known to have happened before what: this process's vector clock, and the boards that carry it to others.

The clock has a time for each rank of the job. The process's own ticks whenever its accesses become complete, and those
are *stamped* with it. So an access precedes another if the clock that the other began with has reached its stamp.

Whatever is not known exactly is rounded towards more order, which can hide a race but never feign one. So ranks beyond
the clock's lanes share those, and the threads of a process share its clock.

An *event* is a call that synchronises. It begins by looking for stores, releases or acquires, and ends with a tick.
"""

import contextlib
import functools
import os
import sys
import threading
from array import array

cimport cython
from libc.stdint cimport INT32_MAX, INT64_MAX
from libc.string cimport memcpy, memset

from osc_rdma._diagnosis.races.accesses cimport (
    ASSUMED_ORDER, FOUND_STORE, LANES, SHARED_LANES, UNWATCHED_STORES, VIEW, Accesses, blind_spots, cover_bytes, join,
    miss,
)
from osc_rdma._diagnosis.races.ledger cimport CHECKED, CURRENT, FLAGS, HEARD, clocks_at, slot_for
from osc_rdma._diagnosis.sites cimport Site, current_site, is_careful_turn

from mpi4py import MPI

from osc_rdma._diagnosis import output
from osc_rdma._diagnosis.intent import is_intended
from osc_rdma._system import shutdown
from osc_rdma._system.signals import Deferral
from osc_rdma._team.collectives import Exchange

cdef int lane = -1     # until the first board
cdef list live = []    # boards, oldest first
cdef dict counts = {}  # of other processes' accesses, by their nonces
cdef set collective_threads = set()
cdef str why_given_up = None
cdef object process = os.getpid()

boards = live


@cython.final
cdef class Board:
    """The ledgers of one domain, as this rank sees them. Making one and closing it are collective."""

    def __init__(self, Domain domain not None, Domain ledgers not None, races):
        global lane
        cdef Board other
        self.domain, self.ledgers, self.races, self.opened, self.views = domain, ledgers, races, {}, []
        self.own, job_ranks = self.ledger(domain.rank), output.job_ranks(domain.team.comm)
        self.ranks = {} if job_ranks is None else {there: rank for rank, there in enumerate(job_ranks)}
        if lane < 0:
            lane = output.job_rank(domain, domain.rank) % LANES
            shutdown.register(functools.partial(finish, races.conclude), at_exit=True)
        if len({rank % LANES for rank in self.ranks}) < domain.size:
            miss(SHARED_LANES)
        view, flavor = domain.memory.view, domain.spec.flavor
        self.low, self.high = view.address, INT64_MAX if flavor == MPI.WIN_FLAVOR_DYNAMIC else view.address + view.size
        for other in live:
            if max(self.low, other.low) < min(self.high, other.high):
                self.is_shared = other.is_shared = True
        if self.is_shared or flavor == MPI.WIN_FLAVOR_DYNAMIC or domain.memory.on_device:
            miss(UNWATCHED_STORES)
        if flavor in (MPI.WIN_FLAVOR_CREATE, MPI.WIN_FLAVOR_DYNAMIC):
            self.is_viewed = True
            self.take_snapshots(view.size)
        begin_event()
        meet(self)
        live.append(self)
        end_event()

    def close(self):
        try:
            with contextlib.suppress(MPI.Exception):  # a rank is lost
                begin_event()
                self.own.review()
            live.remove(self)
            with contextlib.suppress(MPI.Exception):
                meet(self)
        finally:
            if self in live:
                live.remove(self)
            self.snapshot = None
            self.ledgers.close("the window has been freed")
            end_event()

    cdef Ledger ledger(self, int rank):
        return self.opened.get(rank) or self.opened.setdefault(rank, Ledger(self.ledgers, rank, self.races))

    cdef int take_snapshots(self, i64 size) except -1:
        if self.snapshot is None and size and not self.domain.memory.on_device:
            self.snapshot, self.since = Snapshot(self.own, self.low, size), tick()
            if self.snapshot.is_due(True):
                self.snapshot.renew(NULL)
        return 0

    cdef void describe(self, Access *access, int use, i64 site) noexcept:
        """An access of this rank's that begins now, but for its bytes."""
        global operations
        operations += 1
        hear()
        memset(access, 0, sizeof(Access) - sizeof(Clock))
        access.site, access.operation, access.ended, access.moment = site, operations, operations, INT64_MAX
        access.rank, access.use, access.lane, access.known = self.domain.rank, use, lane, clock

    cdef int enter(self, const Access *access) except -1:
        """In this rank's own ledger."""
        cdef Accesses one = Accesses.__new__(Accesses)
        one.extend(1)[0] = access[0]
        return self.own.fill(self.own.reserve(1), one)

    cdef int release(self, int rank, i64 slot) except -1:
        cdef Ledger ledger = self.ledger(rank)
        return ledger.release(slot, &clock) or ledger.settle()

    cdef int acquire(self, int rank, i64 slot) except -1:
        return self.ledger(rank).acquire(&slot, 1, &clock)

    # For messages.py, whose keys are tuples of integers:

    def release_keys(self, int rank, *keys):
        cdef Ledger ledger = self.ledger(rank)
        for key in keys:
            ledger.release(slot_of(key), &clock)
        ledger.settle()

    def acquire_key(self, int rank, tuple key):
        self.acquire(rank, slot_of(key))

    def acquire_if_new(self, tuple key, int sender):
        """From this rank's ledger. Return whether the slot has a later time of that rank of the job than was known."""
        cdef int before = clock.times[sender % LANES]
        self.acquire(self.domain.rank, slot_of(key))
        return clock.times[sender % LANES] > before

    def acquire_all_of(self, int rank):
        self.acquire(rank, CURRENT)


cdef inline i64 slot_of(tuple key) except -1:
    """Its last number counts its turns."""
    return slot_for(hash(key[:len(key) - 1]), key[len(key) - 1])


cdef int meet(Board self) except -1:
    """Collective: all ranks learn each other's clocks, blind spots and counts."""
    cdef size_t width = sizeof(Clock) // sizeof(i64) + 2
    cdef Clock other
    note_collective()
    row = array("q", (<char *>&clock)[:sizeof(Clock)]) + array("q", [blind_spots[0], operations])
    with Deferral():
        rows = Exchange(self.ledgers.team, self.ledgers.number, False, row).rows()
    cdef bytes table = rows.tobytes()
    for rank, nonce in enumerate(self.ledgers.team.nonces):
        memcpy(&other, <i64 *><char *>table + <size_t>rank * width, sizeof(Clock))
        join(&clock, &other)
        blind_spots[0] |= rows[(rank + 1) * width - 2]
        if rank != self.ledgers.rank:
            counts[nonce] = rows[(rank + 1) * width - 1]
    return 0


cdef inline void hear() noexcept:
    """Acquire what may have come without any call."""
    cdef Board board
    cdef Clock *pair
    for board in live:
        pair = clocks_at(board.own.memory, HEARD)
        join(&clock, pair)
        join(&clock, pair + 1)
        if board.is_viewed:
            pair = clocks_at(board.own.memory, FLAGS)
            join(&clock, pair)
            join(&clock, pair + 1)


cdef int tick() noexcept:
    """Return the new time. At its greatest, all is ordered."""
    cdef Board board
    if lane < 0:
        return 0
    clock.times[lane] += clock.times[lane] < INT32_MAX
    for board in live:
        clocks_at(board.own.memory, CURRENT)[0] = clock
        clocks_at(board.own.memory, CHECKED).times[0] = min(operations, <i64>INT32_MAX)
        clocks_at(board.own.memory, CHECKED).times[1] = blind_spots[0]
    return clock.times[lane]


cpdef int begin_event(bint judges=True) except -1:
    """Unless it `judges`, the stores so far count as made at any time until the next event."""
    global events
    cdef Py_ssize_t index = 0
    cdef Board board
    cdef Site site = None
    cdef bint is_due
    events += 1
    hear()
    while judges and index < len(live):
        board, index = live[index], index + 1
        is_due = board.snapshot is not None and not board.is_shared
        if is_due and site is None:
            site = current_site()
            site.events += 1
        is_due = is_due and board.snapshot.is_due(is_careful_turn(site.events))
        if is_due or board.views:
            judge_plain_accesses(board, is_due)
    return 0


cpdef int end_event() except -1:
    cdef Board board
    cdef int time = tick()
    for board in live:
        board.since = board.since or time
    return 0


cdef int judge_plain_accesses(Board self, bint with_stores) except -1:
    """Each counts as having begun now, and as having ended at the earliest time at which it may have."""
    global operations
    cdef Access access
    cdef Snapshot snapshot = self.snapshot
    if self.domain.closed is not None and not self.domain.is_freed:  # in a forked child
        return 0
    self.describe(&access, VIEW, 0)
    operations -= 1
    access.operation = access.ended = 0  # so they precede all of this rank's own operations
    cover_bytes(&access, 0, self.high - self.low)
    while self.views:
        view, access.site, access.stamp = self.views.pop()
        if sys.getrefcount(view) <= 2:  # one that the program has kept may be for later
            self.enter(&access)
    if with_stores:
        access.use, access.site, access.stamp, self.since = FOUND_STORE, current_site().key, self.since, 0
        snapshot.renew(&access if access.stamp and not is_intended() else NULL)
    return 0


def note_collective():
    collective_threads.add(threading.get_ident())
    if len(collective_threads) > 1:
        give_up("several threads make collective calls")


cdef list one_of_each_team():
    return list({board.domain.team: board for board in live}.values())


def note_assumption():
    """A step of the program's makes this rank `tell` or `listen`, though it may order far less."""
    if live:
        miss(ASSUMED_ORDER)


def tell(bint may_wait=True):
    """This rank may be about to tell any other of all that it knows. Only a mapped ledger needs no answer."""
    cdef Board board
    if not live or os.getpid() != process:
        return
    begin_event()
    for board in one_of_each_team():
        for rank in range(board.domain.size):
            with contextlib.suppress(MPI.Exception):  # that rank has ended
                if may_wait or (board.ledgers.plan.maps_rank(rank) and not board.ledgers.has_own_atomics):
                    board.release(rank, HEARD)
    end_event()


def listen():
    """This rank may have heard of all that any other knows."""
    cdef Board board
    for board in one_of_each_team():
        for rank in range(board.domain.size):
            with contextlib.suppress(MPI.Exception):
                board.acquire(rank, CURRENT)
    end_event()


cpdef int give_up(str reason) except -1:
    """From now on, ranks may synchronise unseen at any time. That spreads to all who acquire this clock."""
    global why_given_up
    cdef int each
    if why_given_up is None:
        why_given_up = reason
        for each in range(LANES):
            clock.times[each] = INT32_MAX
        tell()
    return 0


cdef int review_own() except -1:
    cdef Board board
    for board in list(live):
        if board.ledgers.closed is None and board.ledgers.team.threaded:
            board.own.review()
    return 0


def finish(conclude):
    """At the end of this process. Nobody is waited for, so each rank reviews all ledgers that it may be last in."""
    cdef Board board
    cdef Ledger ledger
    cdef i64 slot = CHECKED
    cdef Clock found
    is_first = not MPI.Is_initialized() or MPI.COMM_WORLD.rank == 0
    with contextlib.suppress(MPI.Exception):
        begin_event()
    for board in list(live):
        ranks = range(board.domain.size) if is_first else list(board.opened)
        # A transport that needs its target might wait for a rank that is failing.
        for rank in [board.domain.rank] if board.domain.has_own_atomics else ranks:
            with contextlib.suppress(MPI.Exception):
                ledger = board.ledger(rank)
                ledger.review()
                if is_first and rank != board.domain.rank:
                    memset(&found, 0, sizeof(Clock))
                    ledger.acquire(&slot, 1, &found)
                    counts[board.domain.team.nonces[rank]] = found.times[0]
                    blind_spots[0] |= found.times[1]
    if is_first and os.getpid() == process:
        reason = why_given_up or ("a rank may synchronise unseen" if clock.times[lane] == INT32_MAX else None)
        conclude(operations + sum(counts.values()), reason, blind_spots[0])
