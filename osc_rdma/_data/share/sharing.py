"""`share` and `shared_zeros`. What they return is plain: nothing in it refers to a communicator."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import os
from collections.abc import Iterator, Sequence
from typing import Any, SupportsIndex, TypeVar, cast

import numpy as np
from mpi4py import MPI
from numpy.typing import DTypeLike, NDArray

from osc_rdma._core.collective import collective_call, require_equal
from osc_rdma._data.share import pickling
from osc_rdma._data.share.blocks import Block, copy_on_write, host_block
from osc_rdma._memory.arrays import shareable_form
from osc_rdma._memory.files import Mapping
from osc_rdma._memory.segments import SharedBlock
from osc_rdma._system.errors import Error
from osc_rdma._system.package_lock import locked
from osc_rdma._team.agreement import agree, broadcast, gather_values
from osc_rdma._team.team import Team

_T = TypeVar("_T")
_MESSAGE = 256 << 20  # bytes; an MPI's counts may have 32 bits


@locked
def share(obj: _T | None, comm: MPI.Intracomm = MPI.COMM_WORLD, root: SupportsIndex = 0) -> _T:
    """Collective: `comm.bcast`, but a page of the arrays in `obj` exists once a host, until a rank writes it."""

    def prepare() -> tuple[int, pickling.Pickled | None]:
        if not 0 <= (sender := operator.index(root)) < team.size:
            raise Error(MPI.ERR_ROOT, f"the root {sender} is not among the ranks 0..{team.size - 1}")
        return sender, pickling.dump(obj) if team.rank == sender else None

    with _team_of(comm) as team:
        sender, pickled = agree(team.comm, prepare)
        require_equal("the root", gather_values(team.comm, sender))
        length, extents, size = broadcast(
            team.comm, pickled and (len(pickled.stream), pickled.extents, pickled.size), sender
        )
        with host_block(team, size, Mapping) as block:
            stream = agree(team.comm, lambda: _write(pickled, block) if pickled else memoryview(bytearray(length)))
            _broadcast_bytes(team.comm, stream, sender)
            if team.spans_hosts:
                _send_to_hosts(team, block.memory, sender)
            memory = copy_on_write(team, block)
        return cast("_T", agree(team.comm, lambda: pickling.load(stream, extents, memory)))


@locked
def shared_zeros(
    shape: SupportsIndex | Sequence[SupportsIndex], dtype: DTypeLike = float, comm: MPI.Intracomm = MPI.COMM_WORLD
) -> NDArray[Any]:
    """Collective: like `numpy.zeros`, but the ranks of a host get the same memory."""
    with _team_of(comm) as team:
        lengths, kind = form = agree(team.comm, lambda: shareable_form(shape, dtype))
        require_equal("the shape and dtype", gather_values(team.comm, form))
        map_file = functools.partial(SharedBlock, merges=False)
        with host_block(team, math.prod(lengths) * kind.itemsize, map_file) as block:
            return np.ndarray(lengths, kind, block.memory)


@contextlib.contextmanager
def _team_of(comm: MPI.Intracomm) -> Iterator[Team]:
    with collective_call(comm), contextlib.ExitStack() as stack:
        team = Team.of(comm)
        stack.callback(team.release)
        yield team


def _write(pickled: pickling.Pickled, block: Block) -> memoryview:
    """Return what is left to send."""
    for array, extent in zip(pickled.arrays, pickled.extents, strict=True):
        if not array.flags.c_contiguous:
            np.ndarray(array.shape, array.dtype, block.memory, extent.start)[...] = array
            continue
        # Through the file: where the pages are small, a store would take a fault for each.
        data, done = array.reshape(-1).view(np.uint8), 0
        while done < array.nbytes:
            done += os.pwrite(block.descriptor, data[done:].data, extent.start + done)
    return pickled.stream


def _send_to_hosts(team: Team, memory: memoryview, root: int) -> None:
    """Collective: copy the block of the root's host to the others."""
    receiver = root if team.is_near(root) else team.neighbours[0]
    receivers = MPI.Intracomm(team.comm.Split(0 if team.rank == receiver else MPI.UNDEFINED, team.rank != root))

    def send() -> None:
        if receivers:
            _broadcast_bytes(receivers, memory, 0)
            receivers.Free()

    agree(team.comm, send)


def _broadcast_bytes(comm: MPI.Intracomm, data: memoryview, root: int) -> None:
    for start in range(0, len(data), _MESSAGE):
        comm.Bcast([data[start : start + _MESSAGE], MPI.BYTE], root)
