"""Windows of each flavor for the trials. Rank 0 is the origin; the last rank, the farthest from it, is the target."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import DTypeLike, NDArray

import osc_rdma

from .harness import Batch, Trial

# Under `python -m osc_rdma`, the name `MPI.Win` no longer means the native class.
NativeWin: type[MPI.Win] = osc_rdma.Win.__mro__[-2]

# "shareable" is `Create` on an array from `osc_rdma.zeros`, beside the native `Create` on an ordinary one.
FLAVORS = ("allocate", "create", "dynamic", "shareable")


@dataclass(frozen=True)
class Target:
    """The `nbytes` at displacement `start` on `rank`. Displacements count bytes."""

    win: MPI.Win
    rank: int
    start: int
    nbytes: int

    @contextmanager
    def epoch(self) -> Iterator[None]:
        self.win.Lock_all()
        yield
        self.win.Unlock_all()

    def read(self, dtype: DTypeLike = np.int64) -> NDArray[Any]:
        """Fetch all the bytes, in a passive epoch that the caller has open."""
        data = np.empty(self.nbytes, np.uint8).view(dtype)
        self.win.Get(data, self.rank, self.start)
        self.win.Flush(self.rank)
        return data


Operation = Callable[[Target], AbstractContextManager[Batch]]


@contextmanager
def open_target(window_class: type[MPI.Win], comm: MPI.Intracomm, flavor: str, nbytes: int) -> Iterator[Target]:
    """Collective. The memory starts as zeros.

    An exception skips the tear-down: that is collective, and would hang the one rank that has an error to report.
    """
    rank = comm.size - 1
    size = nbytes if comm.rank == rank else 8
    if flavor == "allocate":
        win = window_class.Allocate(size, 1, comm=comm)
        memory = np.asarray(win.tomemory())
    else:
        shareable = flavor == "shareable" and window_class is not NativeWin
        memory = osc_rdma.zeros(size, np.uint8) if shareable else np.zeros(size, np.uint8)
        win = window_class.Create_dynamic(comm=comm) if flavor == "dynamic" else window_class.Create(memory, comm=comm)
    memory[:] = 0
    start = 0
    if flavor == "dynamic":
        win.Attach(memory)
        start = comm.bcast(MPI.Get_address(memory), root=rank)
    comm.Barrier()
    yield Target(win, rank, start, nbytes)
    comm.Barrier()
    if flavor == "dynamic":
        win.Detach(memory)
    win.Free()


def idle(count: int) -> None:
    """The batch of a rank that takes no part."""


def from_origin(comm: MPI.Intracomm, flavor: str, operation: Operation, nbytes: int = 8) -> Trial:
    """Make a trial in which the origin alone runs `operation`."""

    @contextmanager
    def trial(window_class: type[MPI.Win]) -> Iterator[Batch]:
        with open_target(window_class, comm, flavor, nbytes) as target:
            if comm.rank == 0:
                with operation(target) as batch:
                    yield batch
            else:
                yield idle

    return trial


def from_all(
    comm: MPI.Intracomm,
    flavor: str,
    operation: Callable[[Target, MPI.Intracomm], AbstractContextManager[Batch]],
) -> Trial:
    """Make a trial in which every rank runs `operation`."""

    @contextmanager
    def trial(window_class: type[MPI.Win]) -> Iterator[Batch]:
        with open_target(window_class, comm, flavor, 8) as target, operation(target, comm) as batch:
            yield batch

    return trial
