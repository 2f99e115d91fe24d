"""`share(gpu=True)`: take an object's GPU arrays out of its pickle, and keep one copy of them on each GPU.

The copy is one allocation, which the first rank of each GPU makes and the others map. The driver frees it with the last
mapping, so no rank has to be told.
"""

from __future__ import annotations

import contextlib
import contextvars
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from osc_rdma._data.array.device_block import exposed
from osc_rdma._data.libraries import Library, current_library, library_of
from osc_rdma._data.share import reducers
from osc_rdma._memory.device import driver
from osc_rdma._memory.device.exports import DeviceAllocation, Export, Import
from osc_rdma._team.agreement import agree, broadcast, gather_values
from osc_rdma._team.team import Team

_ALIGNMENT = 512  # as that of the libraries' own allocations
_MESSAGE = 64 << 20
_BYTE = np.dtype(np.uint8)
_memory: contextvars.ContextVar[_Memory] = contextvars.ContextVar("memory")


class _Place(NamedTuple):
    library: str
    offset: int
    size: int
    shape: tuple[int, ...]
    dtype: Any  # the library's own

    def view(self, memory: _Memory) -> Any:
        raw = current_library(self.library).from_interface(memory)
        return raw[self.offset : self.offset + self.size].view(self.dtype).reshape(self.shape)


class _Memory:
    """The arrays that view a mapping hold this."""

    def __init__(self, mapping: DeviceAllocation | Import, address: int, size: int) -> None:
        self.mapping, self.address, self.size = mapping, address, size
        # PyTorch refuses memory that says it is read-only.
        self.__cuda_array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 3}
        weakref.finalize(self, mapping.close_when_idle).atexit = False


class GpuArrays:
    """Of one call of `share`. Only the root has any, until `spread`."""

    def __init__(self) -> None:
        self._taken: dict[object, tuple[_Place, Any]] = {}  # by what an array views, so that tied weights stay so
        self._size = 0

    @contextlib.contextmanager
    def taking(self) -> Iterator[None]:
        """Around the pickling."""
        token = reducers.gpu_reducer.set(self._reduce)
        try:
            yield
        finally:
            reducers.gpu_reducer.reset(token)

    def _reduce(self, array: Any) -> tuple[Any, ...]:
        library = library_of(array)
        assert library
        key = library, library.address_of(array), array.shape, array.dtype, library.is_packed(array) or id(array)
        if key not in self._taken:
            place = _Place(library.name, self._size, array.nbytes, tuple(array.shape), array.dtype)
            self._taken[key] = place, array
            self._size += array.nbytes + -array.nbytes % _ALIGNMENT
        state = (array.requires_grad, vars(array)) if library.name == "torch" else ()
        return _arrived, (self._taken[key][0], *state)

    @contextlib.contextmanager
    def spread(self, team: Team, root: int) -> Iterator[None]:
        """Collective, around the loading."""
        names = [place.library for place, _ in self._taken.values()]
        size, names = broadcast(team.comm, (self._size, names[:1]), root)
        token = _memory.set(self._on_each_gpu(team, root, size, names[0])) if size else None
        try:
            yield
        finally:
            if token:
                _memory.reset(token)

    def _on_each_gpu(self, team: Team, root: int, size: int, name: str) -> _Memory:
        def identify() -> tuple[Library, Any, bytes]:
            library = current_library(name)
            gpu = exposed(library.empty((1,), _BYTE)).owner.gpu  # type: ignore[attr-defined]
            return library, gpu, bytes(driver.call("cuDeviceGetUuid", gpu.device).bytes)

        def make() -> _Memory | None:
            if team.rank != maker:
                return None
            allocation = DeviceAllocation(gpu, size)
            memory = _Memory(allocation, allocation.address, size)
            for place, array in self._taken.values():
                here, there = current_library(place.library), library_of(array)
                assert there
                values = here.plain(array) if there is here else here.from_numpy(there.to_numpy(array))
                exposed(here.assign(place.view(memory), values))  # which waits for the copy
            return memory

        def offer() -> tuple[int, bytes] | None:
            if made is None or groups.count(groups[team.rank]) == 1:
                return None
            export = exports.enter_context(contextlib.closing(Export(gpu, made.address, size)))
            return made.address, export.description

        def take() -> _Memory:
            if (memory := made) is None:
                address, description = offers[maker]
                mapping = Import(gpu, description, team.addresses[maker].open)
                memory = _Memory(mapping, address + mapping.shift, size)
            memory.mapping.forbid_writes()
            return memory

        library, gpu, uuid = agree(team.comm, identify)
        groups = gather_values(team.comm, (team.neighbours[0], uuid)).numbers.tolist()
        maker = root if groups[root] == groups[team.rank] else groups.index(groups[team.rank])
        made = agree(team.comm, make)
        if len(set(groups)) > 1:
            _send_to_makers(team, root, library, made, size)
        with contextlib.ExitStack() as exports:
            offers = gather_values(team.comm, agree(team.comm, offer))
            return agree(team.comm, take)


def _send_to_makers(team: Team, root: int, library: Library, made: _Memory | None, size: int) -> None:
    """Collective: copy the root's allocation to the others, by way of the hosts."""

    def read() -> Any:
        if team.rank == root:
            return library.to_numpy(library.from_interface(made)[part])
        return made and np.empty(len(range(size)[part]), _BYTE)

    def send() -> None:
        if made:
            makers.Bcast([values, MPI.BYTE], 0)
        if made and team.rank != root:
            exposed(library.assign(library.from_interface(made)[part], library.from_numpy(values)))

    makers = MPI.Intracomm(team.comm.Split(0 if made else MPI.UNDEFINED, team.rank != root))
    try:
        for start in range(0, size, _MESSAGE):
            part = slice(start, start + _MESSAGE)
            values = agree(team.comm, read)
            agree(team.comm, send)
    finally:
        if makers:
            makers.Free()


def _arrived(place: _Place, requires_grad: bool = False, state: dict[str, Any] | None = None) -> Any:
    array = place.view(_memory.get())
    if state is None:
        return array
    vars(array := array.detach()).update(state)
    return array.requires_grad_(requires_grad)
