"""The collectives that make and free a window. They can be interrupted.

Compiled code runs no signal handler, so Ctrl-C never comes between beginning a request and remembering it.
"""

from array import array

cimport cython
from libc.string cimport memcpy

from mpi4py import MPI

from osc_rdma._system.wait import until

DEVICE_TAG = 32767  # the largest that every MPI allows; windows have those below

cdef object IN_PLACE = MPI.IN_PLACE
cdef list abandoned = []  # requests that may still write to their buffers


cdef bytearray all_gather(Watch team, comm, const char *own, i64 size):
    cdef bytearray table = bytearray(size * <i64>team.size)
    memcpy(<char *>table + size * <i64>team.rank, own, size)
    request = comm.Iallgather(IN_PLACE, table)
    try:
        until(request.Test, team)
    except BaseException:
        abandoned.append(request)
        raise
    return table


def gather(Watch team not None, comm, row):
    """Collective: a row of integers from every rank of the team, one after the other. `comm` has the same ranks."""
    cdef bytes own = array("q", row).tobytes()
    return array("q", all_gather(team, comm, own, len(own)))


cdef inline int *word_of(bytearray buffer) noexcept:
    return <int *><char *>buffer


@cython.final
cdef class Agreement:
    """A barrier that also finds the lowest rank with a complaint. Its tag keeps it apart from other threads'."""

    def __init__(self, Watch team not None, window, bint complains):
        self.team, self.rank, self.size, self.tag, self.distance = team, team.rank, team.size, window % DEVICE_TAG, 1
        self.lowest, self.received = bytearray(sizeof(int)), bytearray(sizeof(int))
        word_of(self.lowest)[0] = self.rank if complains else self.size

    cdef int wait(self) except -2:
        """Return the complaining rank, or -1. After an interrupt, this goes on where it was."""
        cdef int *lowest = word_of(self.lowest)
        comm = self.team.comm
        while self.distance < self.size:
            source = (self.rank + self.size - self.distance) % self.size
            if self.sending is None:
                self.sending = comm.Isend(self.lowest, (self.rank + self.distance) % self.size, self.tag)
                self.receiving = comm.Irecv(self.received, source, self.tag)
            until(self.receiving.Test, self.team, source)
            until(self.sending.Test, self.team, (self.rank + self.distance) % self.size)
            lowest[0], self.sending, self.distance = min(lowest[0], word_of(self.received)[0]), None, 2 * self.distance
        return lowest[0] if lowest[0] < self.size else -1
