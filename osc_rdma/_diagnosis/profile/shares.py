"""What `--profile` tells of `share`: how much of each object is in the block, and how much is private, by type."""

from __future__ import annotations

import contextlib
import gc
import sys
import types
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from osc_rdma._diagnosis import output
from osc_rdma._diagnosis.sites import current_site

_CALLS, _SHARED = "(calls)", "(shared)"  # every other figure is the private bytes of a type
_MOST_TYPES = 5
_NOT_DATA = type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, memoryview

by_place: dict[str, Counter[str]] = {}


def note(obj: object, block: NDArray[np.uint8]) -> None:
    figures = by_place.setdefault(output.place(current_site().key), Counter())
    figures.update({_CALLS: 1, _SHARED: block.size})
    for each, size in _private(obj, range(block.ctypes.data, block.ctypes.data + block.size)):
        figures[output.plain(type(each).__name__)] += size


def line(place: str, figures: Counter[str]) -> str:
    """The mean of all calls and ranks."""
    calls = figures[_CALLS]
    sizes = [(name, size // calls) for name, size in figures.most_common() if name not in (_CALLS, _SHARED)]
    largest = ", ".join(f"{size:,} in {name}" for name, size in sizes[:_MOST_TYPES])
    private = f"{sum(size for _, size in sizes):,} on each rank" + (f": {largest}" if largest else "")
    return f"share: {place}: {figures[_SHARED] // calls:,} bytes once a host, and {private}"


def _private(obj: object, block: range) -> Iterator[tuple[object, int]]:
    """Each object that `obj` leads to, and its own bytes."""
    tensor = getattr(sys.modules.get("torch"), "Tensor", ())
    seen, waiting = {}, [obj]
    while waiting:
        each: Any = waiting.pop()
        kind = type(each)
        if id(each) in seen or issubclass(kind, _NOT_DATA):
            continue
        seen[id(each)] = each
        waiting += gc.get_referents(each)
        # A library's own `__sizeof__` may count the shared arrays too.
        size = sys.getsizeof(each) if type(kind.__sizeof__) is types.MethodDescriptorType else object.__sizeof__(each)
        if issubclass(kind, np.ndarray):
            if each.dtype == object:
                waiting += np.asarray(each).flat
            if each.ctypes.data not in block:  # it owns its elements, or views the bytes that pickle has made
                size = max(size, each.nbytes)
        elif issubclass(kind, tensor):
            with contextlib.suppress(RuntimeError, ValueError):  # it has no plain storage
                size += 0 if each.data_ptr() in block else each.nbytes
        yield each, size
