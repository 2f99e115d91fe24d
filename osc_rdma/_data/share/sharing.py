"""`share` and `shared_zeros`. What they return is plain: nothing in it refers to a communicator."""

from __future__ import annotations

import contextlib
import copyreg
import functools
import gc
import io
import math
import operator
import os
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple, SupportsIndex, TypeVar, cast

import numpy as np
from mpi4py import MPI
from numpy.typing import DTypeLike, NDArray

from osc_rdma._core.collective import require_equal
from osc_rdma._data.share import pickling, reducers
from osc_rdma._data.share.blocks import Block, copy_on_write, host_block, team_of
from osc_rdma._data.share.gpu_arrays import GpuArrays
from osc_rdma._data.share.placement import lay_out
from osc_rdma._memory.arrays import shareable_form
from osc_rdma._memory.files import Mapping
from osc_rdma._memory.segments import SharedBlock
from osc_rdma._system import defaults
from osc_rdma._system.errors import Error
from osc_rdma._system.package_lock import locked
from osc_rdma._team.agreement import agree, broadcast, gather_values
from osc_rdma._team.team import Team

_T = TypeVar("_T")
_MESSAGE = 256 << 20  # bytes; an MPI's counts may have 32 bits
_ALIGNMENT = 64


class _Pickled(NamedTuple):
    stream: memoryview
    places: list[Any]
    parts: list[tuple[int, NDArray[Any]]]
    size: int


@locked
def share(obj: _T | None, comm: MPI.Intracomm = MPI.COMM_WORLD, root: SupportsIndex = 0, *, gpu: bool = False) -> _T:
    """Collective: `comm.bcast`, but a page of the arrays in `obj` exists once a host, until a rank writes it.

    With `gpu`, its arrays on GPUs exist once on each rank's current GPU, and can only be read.
    """
    on_gpus = GpuArrays() if gpu else None

    def prepare() -> tuple[int, _Pickled | None]:
        if not 0 <= (sender := operator.index(root)) < team.size:
            raise Error(MPI.ERR_ROOT, f"the root {sender} is not among the ranks 0..{team.size - 1}")
        with on_gpus.taking() if on_gpus else contextlib.nullcontext():
            return sender, _dump(obj) if team.rank == sender else None

    with team_of(comm) as team:
        sender, pickled = agree(team.comm, prepare)
        told = gather_values(team.comm, (sender, bool(on_gpus)))
        for name, given in zip(("the root", "gpu"), zip(*told, strict=True), strict=True):
            require_equal(name, given)
        length, places, size = broadcast(team.comm, pickled and (len(pickled[0]), pickled.places, pickled.size), sender)
        with host_block(team, size, Mapping) as block:
            stream = agree(team.comm, lambda: _write(pickled, block) if pickled else memoryview(bytearray(length)))
            _broadcast_bytes(team.comm, stream, sender)
            if team.spans_hosts:
                _send_to_hosts(team, block.memory, sender)
            memory = copy_on_write(team, block)
        with on_gpus.spread(team, sender) if on_gpus else contextlib.nullcontext():
            return cast("_T", agree(team.comm, lambda: _load(stream, places, memory)))


@locked
def shared_zeros(
    shape: SupportsIndex | Sequence[SupportsIndex], dtype: DTypeLike = float, comm: MPI.Intracomm = MPI.COMM_WORLD
) -> NDArray[Any]:
    """Collective: like `numpy.zeros`, but the ranks of a host get the same memory."""
    with team_of(comm) as team:
        lengths, kind = form = agree(team.comm, lambda: shareable_form(shape, dtype))
        require_equal("the shape and dtype", gather_values(team.comm, form))
        map_file = functools.partial(SharedBlock, merges=False)
        with host_block(team, math.prod(lengths) * kind.itemsize, map_file) as block:
            return np.ndarray(lengths, kind, block.memory)


def _dump(obj: object) -> _Pickled:
    """A program's own `MPI.pickle` takes the place of our pickler."""
    if gc.get_referents(MPI.pickle)[:2] == [pickle.dumps, pickle.loads]:  # mpi4py has no getter for them
        pickler = pickling.Pickler(file := io.BytesIO())
        pickler.dump(obj)
        return _Pickled(file.getbuffer(), *pickler.take_layout(_ALIGNMENT))
    if not _has_out_of_band():
        return _Pickled(memoryview(MPI.pickle.dumps(obj)), [], [], 0)
    # Any pickler looks into `copyreg`. What the reducers give is right in other threads' pickles too.
    added = [kind for kind in reducers.known_types() if kind not in copyreg.dispatch_table]
    copyreg.dispatch_table.update(dict.fromkeys(added, reducers.reduce))
    try:
        stream, buffers = MPI.pickle.dumps_oob(obj)
    finally:
        for kind in added:
            del copyreg.dispatch_table[kind]
    arrays = [pickling.as_bytes(each) for each in buffers]
    return _Pickled(memoryview(stream), *lay_out(arrays, _ALIGNMENT, apart=range(len(arrays))))


def _has_out_of_band() -> bool:
    """Whether the functions of `MPI.pickle` take the arguments for that."""
    try:
        MPI.pickle.loads_oob(*MPI.pickle.dumps_oob(None))
    except TypeError:
        return False
    return True


def _load(stream: memoryview, places: list[Any], block: NDArray[np.uint8]) -> Any:
    obj = MPI.pickle.loads_oob(stream, pickling.buffers(places, block)) if places else MPI.pickle.loads(stream)
    if defaults.profile is not None:
        from osc_rdma._diagnosis.profile import shares

        shares.note(obj, block)
    return obj


def _write(pickled: _Pickled, block: Block) -> memoryview:
    """Return what is left to send."""
    for offset, array in pickled.parts:
        if not array.flags.c_contiguous:
            np.ndarray(array.shape, array.dtype, block.memory, offset)[...] = array
            continue
        # Through the file: where the pages are small, a store would take a fault for each.
        data, done = array.reshape(-1).view(np.uint8), 0
        while done < array.nbytes:
            done += os.pwrite(block.descriptor, data[done:].data, offset + done)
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
