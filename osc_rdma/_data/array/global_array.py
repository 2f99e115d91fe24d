"""`GlobalArray`: NumPy's indexing on blocks that are spread over ranks."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, SupportsIndex, cast

import numpy as np
from mpi4py import MPI
from numpy.typing import ArrayLike, DTypeLike

from osc_rdma._core import connect
from osc_rdma._core.collective import collective_call, require_equal
from osc_rdma._core.sync.fence import Fences
from osc_rdma._core.sync.notify import Counters
from osc_rdma._data import memory, sources
from osc_rdma._data.array import collective_reduce, files, grids, halos, locking
from osc_rdma._data.array.boundary import WithBoundary, inner_shape
from osc_rdma._data.array.device_block import DeviceBlock
from osc_rdma._data.array.distribution import Distribution
from osc_rdma._data.array.fast_path import FastPath
from osc_rdma._data.array.ghosts import Ghosts, Update
from osc_rdma._data.array.indexing import coordinates
from osc_rdma._data.array.reading import Pending, Reader
from osc_rdma._data.array.writing import Alias, Op, Writable
from osc_rdma._data.libraries import library_like, library_of, on_host
from osc_rdma._data.ranks import RankOwners
from osc_rdma._data.scoped import Scoped
from osc_rdma._data.workers.relay import Holder
from osc_rdma._diagnosis.sites import polling
from osc_rdma._system.errors import Error
from osc_rdma._system.numba_types import numba_type
from osc_rdma._system.package_lock import locked_methods
from osc_rdma._system.wait import until
from osc_rdma._team.agreement import agree, gather_values
from osc_rdma._team.collectives import together

if TYPE_CHECKING:
    from typing_extensions import Self

_Integers = SupportsIndex | Sequence[SupportsIndex]
_Flags = bool | Sequence[bool]


@locked_methods
class GlobalArray(Scoped, Writable, FastPath):
    """An array that is split into blocks over the ranks of a communicator. Each of them can read and write all of it.

    Making one is collective, and it begins as zeros. Each access is complete, at its targets too, when it returns.
    `grid` has the number of blocks along each axis, or 0 to have that chosen; by default only the first is split.
    `ghosts` is the width of a halo around each block, and `periodic` says whether that wraps around the array's ends.
    With `like`, an array of PyTorch or CuPy, this rank's block lies on its device, and results are of its library.
    """

    __module__ = "osc_rdma"
    _owners: RankOwners
    _numba_type_ = numba_type("osc_rdma._numba.arrays")

    def __init__(
        self,
        shape: _Integers,
        dtype: DTypeLike | Any = float,
        comm: MPI.Intracomm = MPI.COMM_WORLD,
        grid: Sequence[SupportsIndex] | None = None,
        ghosts: _Integers = 0,
        periodic: _Flags = False,
        *,
        like: Any = None,
    ) -> None:
        def describe() -> tuple[Any, ...]:
            lengths, kind = grids.checked_form(shape, dtype)
            parts = grids.chosen_grid(lengths, grid, comm.size)
            return (lengths, kind, parts, grids.checked_halo(len(lengths), ghosts, periodic)), self._adopt(like, kind)

        with collective_call(comm):
            told = gather_values(comm, agree(comm, describe))
            if len(told.values) > 1:
                require_equal("the shape, dtype, grid and halo", [form for form, _ in told])
            lengths, kind, parts, halo = told[comm.rank][0]
            any_gpu = any(on_gpu for _, on_gpu in told.values)
            self._open(list(map(grids.even_starts, lengths, parts)), kind, halo, comm, any_gpu)

    @classmethod
    def from_local(
        cls,
        array: ArrayLike,
        comm: MPI.Intracomm = MPI.COMM_WORLD,
        *,
        ghosts: _Integers = 0,
        periodic: _Flags = False,
        like: Any = None,
    ) -> Self:
        """Collective: join copies of the ranks' arrays, which may have any number of rows, in the order of rank."""
        self = cls.__new__(cls)
        part: Any = None

        def describe() -> tuple[Any, ...]:
            nonlocal part
            part = array if library_of(array) else np.asarray(array)
            (rows, *row_shape), kind = grids.checked_form(tuple(part.shape), part.dtype)
            return (
                rows,
                (tuple(row_shape), kind, grids.checked_halo(part.ndim, ghosts, periodic)),
                self._adopt(like, kind),
            )

        with collective_call(comm):
            counts, forms, on_gpus = zip(*gather_values(comm, agree(comm, describe)), strict=True)
            require_equal("the shape of a row, the dtype and the halo", forms)
            row_shape, kind, halo = forms[comm.rank]
            self._open(
                [np.cumsum([0, *counts]), *([0, length] for length in row_shape)], kind, halo, comm, any(on_gpus)
            )
            self.local = part
            self.sync()
        return self

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        comm: MPI.Intracomm = MPI.COMM_WORLD,
        grid: Sequence[SupportsIndex] | None = None,
        ghosts: _Integers = 0,
        periodic: _Flags = False,
        *,
        boundary: bool = False,
        like: Any = None,
    ) -> Self:
        """Collective: `from_array` for a `.npy` file."""
        return cls.from_array(path, comm, grid, ghosts, periodic, boundary=boundary, like=like)

    @classmethod
    def from_array(
        cls,
        source: Any,
        comm: MPI.Intracomm = MPI.COMM_WORLD,
        grid: Sequence[SupportsIndex] | None = None,
        ghosts: _Integers = 0,
        periodic: _Flags = False,
        *,
        boundary: bool = False,
        like: Any = None,
    ) -> Self:
        """Collective: a new array with the values of a `.npy` file, or of anything with `shape`, `dtype` and slices.

        Each rank reads a share of those. The halo is zeros; with `boundary`, it is filled from a source that includes
        the outer ghost cells.
        """

        def shape_of() -> tuple[int, ...]:
            with sources.file_errors(f"load {source}") if sources.is_path(source) else contextlib.nullcontext():
                lengths = grids.checked_form(opened.shape, opened.dtype)[0]
            return (
                inner_shape(lengths, grids.checked_halo(len(lengths), ghosts, periodic).ghosts) if boundary else lengths
            )

        with collective_call(comm), sources.opened(source, comm) as opened:
            require_equal("boundary", gather_values(comm, bool(boundary)))
            self = cls(agree(comm, shape_of), opened.dtype, comm, grid, ghosts, periodic, like=like)
            try:
                own = None if boundary or self._device else (self.local_slices, on_host(self.local))
                agree(comm, lambda: files.fill(self._whole(boundary), opened, comm, own))
            except Exception:  # on all ranks
                self.free()
                raise
            self.sync()
        return self

    def _adopt(self, like: Any, dtype: np.dtype[Any]) -> bool:
        """Return whether this rank's block is to be on a GPU."""
        if library := library_like(like):
            library.native(dtype)
            self._library = library
        return bool(library and library.is_on_gpu)

    def _open(
        self, starts: Sequence[ArrayLike], dtype: np.dtype[Any], halo: grids.Halo, comm: MPI.Intracomm, any_gpu: bool
    ) -> None:
        def plan_halo() -> halos.Mailbox:
            halos.require_feasible(distribution, halo.periodic, comm.rank)
            return halos.mailbox_of(distribution, halo.periodic, comm.rank)

        distribution = Distribution(starts, halo.ghosts, dtype)
        mailbox = agree(comm, plan_halo) if any(halo.ghosts) else None
        size = mailbox.end if mailbox else distribution.padded_bytes(comm.rank)
        size, library = locking.with_table(size, distribution, comm.rank), self._library
        on_gpu = library if library and library.is_on_gpu else None
        own: Any
        domain, own = memory.allocate_with_gpus(size, comm, on_gpu) if any_gpu else (memory.allocate(size, comm), None)
        self._domain, owners = domain, RankOwners(domain)
        self._connect(distribution, owners, library is not None)
        if any_gpu:
            self._device = agree(comm, lambda: DeviceBlock(distribution, domain, on_gpu) if on_gpu else None)
        self._fences, self._locks = Fences(domain), locking.ArrayLocks(distribution, owners)
        self._comm, self._periodic, self._block = comm, halo.periodic, distribution.block_of(comm.rank)
        shape = distribution.padded_shape(comm.rank)
        if on_gpu:
            padded = on_gpu.view(own[: distribution.padded_bytes(comm.rank)], shape, self.dtype)
        else:
            padded = np.ndarray(shape, self.dtype, memoryview(domain.memory.view))
            if library:
                padded = library.from_numpy(padded)
            elif domain.observer is not None and (watched := domain.observer.note("watched", padded)) is not None:
                padded = watched
        inside = tuple(slice(width, length - width) for width, length in zip(halo.ghosts, padded.shape, strict=True))
        self._views: tuple[Any, Any] | None = padded, padded[inside]
        self._ghosts: Ghosts | None = None
        if mailbox:
            counters = Counters(domain)
            counters.replace(2)
            self._ghosts = agree(comm, lambda: Ghosts(distribution, counters, halo.periodic, mailbox, self._device))
        self._leave = functools.partial(_leave, self._locks, self._device, self._ghosts)
        self._holder = Holder(domain, "array", self._leave)

    @property
    def comm(self) -> MPI.Intracomm:
        """The communicator that it was made on."""
        return self._comm

    @property
    def ghosts(self) -> tuple[int, ...]:
        """The width of the halo along each axis."""
        return self._distribution.ghosts

    @property
    def periodic(self) -> tuple[bool, ...]:
        """For each axis, whether the halo wraps around its ends."""
        return self._periodic

    @property
    def grid(self) -> tuple[int, ...]:
        """The number of blocks along each axis. The ranks have them in C order."""
        return self._distribution.grid

    @property
    def local(self) -> Any:
        """A view of this rank's block. Assigning to it fills the block."""
        return self._own_views()[1]

    @local.setter
    def local(self, values: ArrayLike) -> None:
        self._fill(self.local, values)

    @property
    def padded(self) -> Any:
        """A view of this rank's block with its halo of ghost cells."""
        return self._own_views()[0]

    @padded.setter
    def padded(self, values: ArrayLike) -> None:
        self._fill(self.padded, values)

    @property
    def local_slices(self) -> tuple[slice, ...]:
        """Which block `local` is."""
        return self._block

    @property
    def local_slice(self) -> slice:
        """Which rows `local` holds."""
        return self.local_slices[0]

    def owner(self, index: Any) -> Any:
        """The rank that holds an element, or an array of ranks. Axes after the last that is split may be left out."""
        split = max((axis + 1 for axis, parts in enumerate(self.grid) if parts > 1), default=1)
        shape, indices = coordinates(self.shape, index, split)
        pairs = zip(self._distribution.starts, indices, strict=False)
        parts = [np.searchsorted(starts, each, "right") - 1 for starts, each in pairs]
        ranks = np.broadcast_to(self._distribution.rank_at(parts), shape)
        return ranks.copy() if shape else int(ranks)

    def put_async(self, index: Any, values: ArrayLike) -> Pending:
        """Begin `self[index] = values`. The values may change as soon as this returns."""
        return cast("Pending", self._put(index, values, overlaps=True))

    def accumulate_async(self, index: Any, values: ArrayLike, op: Op = np.add) -> Pending:
        """Begin `accumulate`. The values may change as soon as this returns."""
        return cast("Pending", self._combine(index, values, op, fetches=False, overlaps=True))

    def batch(self) -> contextlib.AbstractContextManager[None]:
        """Buffer the small writes and accumulates of this rank's threads, in order. They are complete at its end.

        Any other access first sends what is buffered.
        """
        return self._buffer

    def reduce(self, op: Op, axis: SupportsIndex | tuple[SupportsIndex, ...] | None = None) -> Any:
        """Collective: `op.reduce(self, axis)` on all ranks, after a `sync`. The order must not matter to `op`."""
        self.sync()
        with together(comm := self._domain.team.comm):
            result = collective_reduce.reduce(self._distribution, self.local, op, axis, comm)
        return self._library.from_numpy(np.asarray(result)) if self._library else result

    @polling
    def wait_until(self, index: Any, condition: Callable[[Any], Any], timeout: float | None = None) -> Any:
        """Return `self[index]` once `condition` of it is all true. Raise `TimeoutError` after `timeout` seconds."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout

        def look() -> list[Any]:
            values = self[index]
            if np.all(on_host(condition(values))):
                return [values]
            if time.monotonic() >= deadline:
                raise TimeoutError(f"after {timeout} s, the condition is not true of {values}")
            return []

        return (look() or until(look, self._domain.team))[0]

    def sync(self) -> None:
        """Collective: a barrier, after which every rank sees all earlier writes, those to `local` too."""
        self._domain.require_open()
        self._domain.team.poll()
        self._buffer.settle()
        try:
            if self._device:
                self._device.wait()
        except (IndexError, MPI.Exception) as error:
            self._fences.cross(error)
        self._fences.cross()

    def update_ghosts(self) -> None:
        """Collective: fill the halo of `padded` from the blocks around. It waits only for the ranks that hold those."""
        self._buffer.settle()
        if self._ghosts:
            self._ghosts.update()
        else:
            self._domain.require_open()

    def update_ghosts_async(self) -> Update:
        """Begin `update_ghosts`. `local` may change at once; the halo is filled by the result's `wait` or `test`."""
        self._domain.require_open()
        self._buffer.settle()
        return self._ghosts.begin_update(self._holder) if self._ghosts else Update()

    def save(self, path: str | os.PathLike[str], *, boundary: bool = False) -> None:
        """Collective: `write_to` for a `.npy` file."""
        self._domain.require_open()
        with together(comm := self._domain.team.comm):
            path = agree(comm, lambda: os.fspath(path))
        self.write_to(path, boundary=boundary)

    def write_to(self, target: Any, *, boundary: bool = False) -> None:
        """Collective: write a `.npy` file, or into an array with this shape and slices; ranks without that give None.

        An older file stays whole until the new one is. `boundary` includes the outer ghost cells.
        """
        self.sync()
        with together(comm := self._domain.team.comm):
            require_equal("boundary", gather_values(comm, bool(boundary)))
            files.write(self._whole(boundary), target, comm)

    def reader(self) -> Reader:
        """An object that reads this array, and that worker processes can use: after a fork, or pickled."""
        self._domain.require_open()
        if self._domain.peers.any_device:
            raise Error(MPI.ERR_UNSUPPORTED_OPERATION, "worker processes cannot read an array that is on GPUs")
        self._holder.admit_workers()
        return Reader(self._distribution, self._holder, self._buffer)

    def stats(self) -> dict[str, dict[str, int]]:
        """For each transport, what this rank has sent through it, as `Win.stats` has it."""
        self._domain.require_open()
        return connect.statistics(self._domain)

    @contextlib.contextmanager
    def lock(self, index: Any = None) -> Iterator[None]:
        """Hold a mutex on the whole array, or on the rows that `index` touches. It binds only those who take one."""
        self._domain.require_open()
        self._settle()
        with self._locks.whole() if index is None else self._locks.rows(on_host(index)):
            try:
                yield
            finally:
                self._settle()

    def free(self) -> None:
        """Collective: end the array, unless it has ended. Views of `local` stay valid."""
        if self._views and not MPI.Is_finalized():
            self._domain.require_open()
            self._holder.free(self._check_free)
        self._views, device, self._device = None, self._device, None
        if device:
            device.end()

    def __repr__(self) -> str:
        block = [f"{each.start}:{each.stop}" for each in self.local_slices]
        own = f"rows {block[0]}" if self.grid[0] == self._domain.size else f"block [{', '.join(block)}]"
        state = f"{own} on rank {self._domain.rank} of {self._domain.size}" if self._views else "freed"
        return f"<GlobalArray shape={self.shape} dtype={self.dtype}, {state}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a GlobalArray cannot be pickled or copied; its `reader()` can, and `array[:]` has its values")

    def _own_views(self) -> tuple[Any, Any]:
        views = self._views
        if not views:
            raise Error(MPI.ERR_WIN, "the array has been freed")
        if not self._domain.closed:
            self._domain.team.poll()
            self._buffer.settle()
        return views

    def _fill(self, view: Any, values: Any) -> None:
        library = self._library
        if library is None:
            view[...] = on_host(values)
        elif values is not view:  # as it is after `+=`
            library.assign(view, self._in_library(library, self._operand(values), tuple(view.shape)))

    def _overlaps_own(self, array: Any) -> bool:
        if isinstance(array, np.ndarray):
            padded = (self._views or self._own_views())[0]
            return not self._device and np.may_share_memory(array, on_host(padded) if self._library else padded)
        return bool(self._device and (library := library_of(array)) and self._device.holds(library.address_of(array)))

    def _whole(self, boundary: bool) -> Any:
        """For files: the array with NumPy's results."""
        if boundary:
            return WithBoundary(self._distribution, self._owners)
        return Alias(self._distribution, self._owners) if self._library else self

    def _settle(self) -> None:
        """A method, since the body of a generator runs without the package lock."""
        self._buffer.settle()
        if self._device:
            self._device.wait()

    def _check_free(self) -> None:
        self._buffer.settle()
        self._locks.check_free()
        self._leave()


def _leave(locks: locking.ArrayLocks, device: DeviceBlock | None, ghosts: Ghosts | None) -> None:
    """Finish what this rank has under way, before its array ends."""
    locks.wait_for_releases()
    if device:
        device.close()
        if ghosts:
            ghosts.end_stream_waits()
