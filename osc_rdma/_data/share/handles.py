"""Let `multiprocessing` hand a shared array to a worker as a place in its block's file. This module needs no MPI.

Only that module's pickler is changed, so any other pickle stays whole. The worker maps the file copy-on-write, anew for
each message, and gets the pages that the rank has written as bytes. So it has the array that a copy would be.
"""

from __future__ import annotations

import bisect
import collections
import contextlib
import functools
import mmap
import os
import resource
import socket
import stat
import sys
import traceback
import weakref
from multiprocessing import connection, context, reduction, resource_sharer
from typing import Any

import numpy as np
from numpy.typing import NDArray

from osc_rdma._data.share import reducers
from osc_rdma._data.share.placement import array_at, bounds_of, place_of
from osc_rdma._data.workers import start_methods
from osc_rdma._memory.files import Mapping
from osc_rdma._memory.view import View
from osc_rdma._system.package_lock import locked

_LARGE = 256 << 10  # bytes, below which a copy is quicker than a descriptor and a mapping
_MOST_FILES = 128  # or an eighth of `ulimit -n`; the arrays of further blocks are copied
_MOST_RANGES = 16  # arrays of a message that get a mapping of their own
_PAGE, _HUGE_PAGE = mmap.PAGESIZE, 2 << 20
_SCANNED = 1 << 16  # pages at a time

_sharer: Any = resource_sharer._resource_sharer  # type: ignore[attr-defined]
_files: dict[weakref.ref[Mapping], _File] = {}
os.register_at_fork(after_in_child=_files.clear)  # a worker may have ended by the time that its message is read


class _File:
    """A descriptor of a block's file."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False

    @functools.cached_property
    def whole(self) -> NDArray[np.uint8]:
        return self.map(0, os.fstat(self.descriptor).st_size, is_written=False)

    def map(self, start: int, end: int, is_written: bool) -> NDArray[np.uint8]:
        """Copy-on-write; or read-only, where a limit on private memory refuses that."""
        mapping = Mapping(self.descriptor, end - start, _HUGE_PAGE if end - start >= _HUGE_PAGE else 1, start)
        mapping.make_private(self.descriptor, start)
        memory = memoryview(View(mapping.address, end - start, mapping))
        try:
            mapping.allow_writes()
        except OSError:
            if is_written:
                raise
            memory = memory.toreadonly()
        return np.frombuffer(memory, np.uint8)


class _Sent:
    """A file in a message, which holds it until the message is read. It loads as a `_File`."""

    def __init__(self, file: _File) -> None:
        if context.get_spawning_popen():
            self._ticket = reduction.DupFd(file.descriptor)
            return
        # As `DupFd` does; but that takes a descriptor for each unread message, and a queue would run out of them.
        self._ticket = object.__new__(resource_sharer.DupFd)
        number = _sharer.register(lambda to, pid: reduction.send_handle(to, file.descriptor, pid), bool)
        vars(self._ticket)["_id"] = number
        # At the exit, its socket must outlast the workers. It goes after them, with its folder.
        if unlink := _sharer._listener._listener._unlink:
            unlink.cancel()

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self._ticket,)


class _Message:
    """What one pickler has met so far."""

    def __init__(self) -> None:
        self.size = self.ranges = 0  # of the shared arrays; how many of them have a mapping of their own
        self.sent = functools.cache(_Sent)
        self._borders = collections.defaultdict[int, list[int]](list)  # of the claimed ranges in each huge page

    def claim(self, low: int, high: int) -> bool:
        """False if it overlaps an earlier range: a write to one array must not change another."""
        for page in range(low // _HUGE_PAGE, -(-high // _HUGE_PAGE)):
            borders = self._borders[page]
            at = bisect.bisect_right(borders, low)
            if at % 2 or bisect.bisect_left(borders, high) > at:
                return False
            borders[at:at] = low, high
        return True

    @functools.cached_property
    def is_for_worker(self) -> bool:
        """False within the `send` of a connection that a listener has made, which may lead to any host."""
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame.f_code is connection.Connection.send.__code__:
                sender = frame.f_locals["self"].fileno()
                if stat.S_ISSOCK(os.fstat(sender).st_mode):
                    kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK  # or a default timeout would change its mode
                    with socket.socket(socket.AF_UNIX, kind, 0, os.dup(sender)) as ends:
                        return not (ends.getsockname() or ends.getpeername())
        return True


def offer(mapping: Mapping, descriptor: int, size: int) -> None:
    """For as long as the block is mapped here."""
    _install()
    if size >= _LARGE and len(_files) < min(_MOST_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8):
        with contextlib.suppress(OSError):  # no descriptor is left
            _files[weakref.ref(mapping, _files.pop)] = _File(os.dup(descriptor))


@functools.cache
def _install() -> None:
    """An override comes before the reducers that PyTorch registers, which would move a tensor to memory of its own."""
    earlier = getattr(reduction.ForkingPickler, "reducer_override", lambda *_: NotImplemented)

    def reducer_override(pickler: Any, obj: Any) -> Any:
        reduced = _reduce(pickler, obj) if _files else NotImplemented
        return earlier(pickler, obj) if reduced is NotImplemented else reduced

    reduction.ForkingPickler.reducer_override = reducer_override  # type: ignore[method-assign]
    start_methods.spare_children_mpi()


@locked
def _reduce(pickler: Any, obj: Any) -> Any:
    address = _address_of(obj)
    for reference, file in _files.copy().items() if address else ():
        if (mapping := reference()) and 0 <= address - mapping.address < mapping.size:
            if type(obj) is not np.ndarray:
                return reducers.reduce(obj)
            with contextlib.suppress(OSError, ValueError, RuntimeError):  # no page map, socket or thread to be had
                return _reduce_array(pickler, obj, mapping, file)
    return NotImplemented


def _address_of(obj: Any) -> int:
    if issubclass(type(obj), np.ndarray):
        return int(obj.ctypes.data) if obj.size else 0
    if issubclass(type(obj), getattr(sys.modules.get("torch"), "Tensor", ())):
        with contextlib.suppress(RuntimeError, ValueError):  # it has no plain storage
            return int(obj.data_ptr())
    return 0


def _reduce_array(pickler: Any, array: NDArray[Any], mapping: Mapping, file: _File) -> Any:
    """A large array gets a mapping of its own range. Small ones, or many, share one of the whole block."""
    message = vars(pickler).get("osc_rdma") or vars(pickler).setdefault("osc_rdma", _Message())
    message.size += array.nbytes
    low, high, address = (each - mapping.address for each in bounds_of(array))
    pages = range(low // _PAGE, -(-high // _PAGE))
    if message.size < _LARGE or len(pages) > array.nbytes or not message.is_for_worker:
        return NotImplemented
    written = _written(mapping.address // _PAGE, pages)
    if len(written) * _PAGE > array.nbytes:
        return NotImplemented
    is_one_of_many = array.nbytes < _LARGE or message.ranges >= _MOST_RANGES
    if is_one_of_many and not len(written) and message.claim(mapping.address + low, mapping.address + high):
        return _in_whole_block, (message.sent(file), place_of(array, address, array.strides))
    if array.nbytes < _LARGE:
        return NotImplemented
    message.ranges += 1
    start = low - low % _HUGE_PAGE
    patch = np.asarray(View(mapping.address, mapping.size, mapping)).reshape(-1, _PAGE)[written]
    place = place_of(array, address - start, array.strides)
    return _in_own_range, (message.sent(file), start, pages.stop * _PAGE, place, written - start // _PAGE, patch)


def _written(first: int, pages: range) -> NDArray[np.intp]:
    """Those of the pages, counted from the `first` of a mapping, that are private by now."""
    found = []
    with open("/proc/self/pagemap", "rb", buffering=0) as table:
        for start in pages[::_SCANNED]:
            count = min(_SCANNED, pages.stop - start)
            entries = os.pread(table.fileno(), 8 * count, 8 * (first + start))
            kinds = np.frombuffer(entries, np.uint64, count) >> np.uint64(61)  # present, swapped, the file's own
            found.append(start + np.flatnonzero((kinds == 4) | (kinds == 2)))
    return np.concatenate(found)


def _received(duplicate: Any) -> _File:
    os.set_inheritable(descriptor := duplicate.detach(), False)
    return _File(descriptor)


def _in_whole_block(file: _File, place: Any) -> NDArray[Any]:
    return array_at(place, file.whole)


def _in_own_range(file: _File, start: int, end: int, place: Any, pages: Any, patch: Any) -> NDArray[Any]:
    memory = file.map(start, end, is_written=bool(len(pages)))
    if len(pages):
        memory.reshape(-1, _PAGE)[pages] = patch
    return array_at(place, memory)
