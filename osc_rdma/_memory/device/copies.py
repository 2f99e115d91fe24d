"""Copies to and from device memory that has an address in this process, and the pinned memory that stages them."""

from __future__ import annotations

import threading
import weakref

from mpi4py import MPI

from osc_rdma._datatypes.runs import Runs
from osc_rdma._memory.device import driver
from osc_rdma._memory.view import View

_SMALLEST_PINNED, _SPARE_BYTES = 1 << 16, 128 << 20
_spare: list[tuple[int, int, int]] = []  # size, address and context: pinning costs far more than a copy
_lock = threading.RLock()


def begin(context: int, packed: int, size: int, device: int, runs: Runs | None, writing: bool) -> None:
    """Copy between `size` packed bytes and device memory: contiguous at `device`, or at `runs` from there."""
    stream = driver.own_stream(context)
    with driver.within(context):
        for offset, length, count, stride in [(0, size, 1, 0)] if runs is None else runs.tolist():
            sides = (device + offset, stride), (packed, length)
            to, source = sides if writing else sides[::-1]
            packed += length * count
            if count > 1 and stride >= length and driver.copy_rows(stream, to, source, length, count):
                continue
            for row in range(count):
                driver.copy(stream, to[0] + row * to[1], source[0] + row * source[1], length)


def finish(context: int) -> None:
    driver.wait_for_stream(context, driver.own_stream(context))


def pinned(near: int, size: int) -> View:
    """Pinned host memory, for copies with the device memory at `near`. It is given back when the view goes."""
    size_class = max(1 << (size - 1).bit_length(), _SMALLEST_PINNED)
    with _lock:
        block = next((each for each in _spare if each[0] == size_class), None)
        if block:
            _spare.remove(block)
    if not block:
        context = driver.context_of(near)
        block = size_class, driver.allocate_pinned(context, size_class), context
    view = View(block[1], size, None)
    weakref.finalize(view, _give_back, block).atexit = False
    return view


def _give_back(block: tuple[int, int, int]) -> None:
    with _lock:
        _spare.append(block)
        while sum(size for size, _, _ in _spare) > _SPARE_BYTES:
            _, address, context = _spare.pop(0)
            driver.free_pinned(context, address)


def to_device(source: memoryview | View, address: int, runs: Runs | None = None) -> None:
    """Write this process's own device memory, and wait for that."""
    _copy(source, address, runs, True)


def from_device(result: memoryview | View, address: int, runs: Runs | None = None) -> None:
    _copy(result, address, runs, False)


def _copy(packed: memoryview | View, address: int, runs: Runs | None, writing: bool) -> None:
    context, buffer = driver.context_of(address), MPI.buffer(packed)
    begin(context, buffer.address, buffer.nbytes, address, runs, writing)
    finish(context)
