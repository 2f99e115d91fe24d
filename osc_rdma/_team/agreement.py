"""Collectives for setting things up. They move buffers, so a program that replaces `MPI.pickle` changes nothing.

None costs a rank a Python object for every other rank.
"""

from __future__ import annotations

import hashlib
import pickle
from array import array
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from osc_rdma._system.errors import Error, as_error
from osc_rdma._system.wait import Progress
from osc_rdma._team.collectives import finish, lowest_rank

_T = TypeVar("_T")


class Gathered(Sequence[_T]):
    """A value for each rank, where ranks with the same one share it. `numbers` has each rank's index in `values`."""

    def __init__(self, values: list[_T], numbers: NDArray[np.int32]) -> None:
        self.values, self.numbers = values, numbers

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rank: Any) -> Any:
        return self.values[self.numbers[rank]]

    def by_first_rank(self) -> dict[int, _T]:
        """Each value, under the lowest rank that has it, in the order of those ranks."""
        return {rank: self[rank] for rank in sorted(np.unique(self.numbers, return_index=True)[1].tolist())}


def agree(comm: MPI.Intracomm, step: Callable[[], _T]) -> _T:
    """Collective: run `step` on every rank, and return its result here. If it fails on one rank, raise on all."""
    try:
        result = step()
    except Exception as error:
        raise_together(comm, error)
        raise
    raise_together(comm, None)
    return result


def raise_together(comm: MPI.Intracomm, failure: Exception | None) -> None:
    """Collective: raise on all ranks if any has a `failure`."""
    told = first_given(comm, None if failure is None else as_error(failure))
    if failure is not None:
        raise as_error(failure) if isinstance(failure, (OSError, MemoryError)) else failure
    if told:
        rank, error = told
        raise Error(error.Get_error_class(), f"rank {rank} failed: {error}")


def first_given(comm: MPI.Intracomm, value: _T | None) -> tuple[int, _T] | None:
    """Collective: the lowest rank whose value is not None, and that value. If there is none, one reduction."""
    rank = lowest_rank(comm, value is not None)
    return None if rank < 0 else (rank, broadcast(comm, value, rank))


def first_objection(comm: MPI.Intracomm, step: Callable[[], str | None]) -> tuple[int, str] | None:
    """Collective: `agree` on a step that may object. Return the lowest rank at which it has, and the reason."""
    return first_given(comm, agree(comm, step))


def broadcast(comm: MPI.Intracomm, value: object, root: int) -> Any:
    data = bytearray(pickle.dumps(value) if comm.rank == root else b"")
    size = array("q", [len(data)])
    finish(comm.Ibcast(size, root), comm=comm)
    data += bytes(size[0] - len(data))
    finish(comm.Ibcast(data, root), comm=comm)
    return pickle.loads(data)


def gather(comm: MPI.Intracomm, row: Sequence[int], progress: Progress | None = None) -> array[int]:
    """Collective: a row of 64-bit integers from every rank, one after the other."""
    table = array("q", row) * comm.size
    finish(comm.Iallgather(MPI.IN_PLACE, table), progress, comm=comm)
    return table


def gather_values(comm: MPI.Intracomm, value: _T) -> Gathered[_T]:
    """Collective. Of the ranks that have the same value, only the first sends it. If all have, one reduction."""
    data = pickle.dumps(value)
    digest = int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little", signed=True)
    if _is_same_everywhere(comm, digest):
        return Gathered([pickle.loads(data)], np.broadcast_to(np.int32(0), comm.size))
    digests, sizes = np.frombuffer(gather(comm, [digest, len(data)]), np.int64).reshape(-1, 2).T
    _, senders, numbers = np.unique(digests, return_index=True, return_inverse=True)
    counts = np.zeros_like(sizes)
    counts[senders] = sizes[senders]
    starts = np.cumsum(counts) - counts
    table = bytearray(int(counts.sum()))
    finish(comm.Iallgatherv(data[: counts[comm.rank]], [table, counts, starts, MPI.UNSIGNED_CHAR]), comm=comm)
    values = [pickle.loads(table[starts[rank] : starts[rank] + counts[rank]]) for rank in senders]
    return Gathered(values, numbers.astype(np.int32))


def _is_same_everywhere(comm: MPI.Intracomm, number: int) -> bool:
    least = array("q", [number, ~number])  # the least complement is that of the greatest number
    finish(comm.Iallreduce(MPI.IN_PLACE, least, MPI.MIN), comm=comm)
    return least[0] == ~least[1]
