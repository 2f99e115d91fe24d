"""The collectives whose waits can be interrupted, and what an interrupted rank owes the others.

Compiled code runs no signal handler, so Ctrl-C never comes between beginning a request and remembering it.

A call of several steps has ranks *arrive*, which can be interrupted, and then *confirm*, with signals deferred. A rank
that is interrupted in between answers the confirmation in advance. So all ranks go on together, or none does.
"""

from array import array

cimport cython

from osc_rdma._system.atomics cimport i64
from osc_rdma._system.wait cimport Progress

from mpi4py import MPI

from osc_rdma._system.errors import Error
from osc_rdma._system.signals import Deferral
from osc_rdma._system.wait import until

RPC_TAG = 32767  # the largest that every MPI allows
DEADLOCK_TAG = RPC_TAG - 1  # windows have those below

cdef enum:  # the words of an `Exchange`'s message
    WINDOW
    LOWEST  # the lowest rank known to complain, or the number of ranks. That number is taken off a rank that has left
    ROWS    # of the sender and of the ranks after it

cdef Progress unknown_ranks = Progress()
cdef list abandoned = []  # requests that may still use their buffers


def finish(request, Progress progress=None, *, comm=None, bint is_arrival=False):
    """`comm` and `is_arrival` are for the search for deadlocks."""
    try:
        until(request.Test, unknown_ranks if progress is None else progress, cause=(comm, is_arrival))
    except BaseException:
        abandoned.append(request)
        raise


cdef tuple begin_lowest_rank(comm, bint yes):
    lowest = array("i", [comm.rank if yes else comm.size])
    return comm.Iallreduce(MPI.IN_PLACE, lowest, MPI.MIN), lowest


def lowest_rank(comm, bint yes):
    """Collective: the lowest rank that says `yes`, or -1."""
    request, lowest = begin_lowest_rank(comm, yes)
    finish(request, comm=comm)
    return lowest[0] if lowest[0] < comm.size else -1


def confirm(int lowest):
    """Take the result of a barrier after all ranks have arrived, in which only those that have left again say yes."""
    if lowest >= 0:
        raise Error(MPI.ERR_OTHER, f"rank {lowest} was interrupted, and has left this call")


def leave(comm):
    """In place of the `lowest_rank` for `confirm`. It does not wait."""
    abandoned.append(begin_lowest_rank(comm, True))


def together(comm):
    """Collective: wait for all ranks. Signals are then deferred until the end of the `with` that takes the result."""
    arrival = comm.Ibarrier()
    try:
        finish(arrival, comm=comm, is_arrival=True)
        deferral = Deferral()
    except BaseException:
        leave(comm)
        raise
    try:
        confirm(lowest_rank(comm, False))
    except BaseException:
        with deferral:
            raise
    return deferral


def begin_barrier(team, window, slot, complains):
    """Begin a barrier on one window, whose `wait` gives the lowest rank that complains. `slot` may be None on all."""
    return Exchange(team, window, complains) if slot is None else slot.arrive(complains)


@cython.final
cdef class Exchange:
    """A barrier on one window that finds the lowest rank with a complaint, and gathers a `row` of integers from each.

    It sends tagged messages on the team's own communicator, so other windows' calls may come before, between or beside.
    """

    cdef Progress team
    cdef object comm, receiving, sending, known, received
    cdef int rank, size, tag
    cdef i64 width, distance

    def __init__(self, Progress team not None, i64 window, bint complains, row=()):
        self.team, self.comm, self.rank, self.size = team, team.comm, team.rank, team.size
        self.tag, self.width, self.distance = window % DEADLOCK_TAG, len(row), 1
        self.known = array("q", [window, self.rank if complains else self.size, *row])
        self.received = array("q", [0]) * (ROWS + self.size * self.width)

    def wait(self):
        """Return the complaining rank, or -1. After an interrupt, this goes on where it was."""
        cdef i64 length
        cdef int to
        while self.distance < self.size:
            length = ROWS + min(self.distance, self.size - self.distance) * self.width
            to = (self.rank + self.size - self.distance) % self.size
            if self.sending is None:
                self.sending = self.comm.Isend(self.known[:length], to, self.tag)
            self.receive((self.rank + self.distance) % self.size)
            until(self.sending.Test, self.team, to, self)
            self.known[LOWEST] = min(self.known[LOWEST], self.received[LOWEST])
            self.known += self.received[ROWS:length]
            self.sending = self.receiving = None
            self.distance *= 2
        return self.known[LOWEST] % self.size if self.known[LOWEST] < self.size else -1

    def was_left(self):
        """After `wait`: whether the complaining rank has left, and so takes part in nothing further."""
        return self.known[LOWEST] < 0

    cdef int receive(self, int source) except -1:
        while True:
            if self.receiving is None:
                self.receiving = self.comm.Irecv(self.received, source, self.tag)
            until(self.receiving.Test, self.team, source, self)
            if self.received[WINDOW] == self.known[WINDOW]:
                return 0
            self.receiving = None  # a rank left an earlier window of this tag, and nobody took its message

    def rows(self):
        """Wait, and return all rows in the order of rank."""
        self.wait()
        cdef i64 first = ROWS + (self.size - self.rank) * self.width
        return self.known[first:] + self.known[ROWS:first]

    def leave(self):
        """In place of `wait`, for a rank that complains. Every other hears of it, and this one does not wait."""
        self.known[LOWEST] = self.rank - self.size
        while self.distance < self.size:
            abandoned.append(self.comm.Isend(self.known, (self.rank + self.size - self.distance) % self.size, self.tag))
            self.distance *= 2
