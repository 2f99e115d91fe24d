"""Windows on GPU memory, beside the bare driver. It needs the extra `cuda` and a GPU, which the ranks may share.

The first rank is the origin, and the last the target. A figure includes the flush. The column `native` is no window:
it is one `cuMemcpyAsync` of as many bytes within the origin's own GPU, and a wait for the stream. That is the least
that a layout or an accumulate could cost, too. Native windows are left out, since most crash on GPU memory.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.testing import assert_array_equal
from numpy.typing import NDArray

import osc_rdma
from osc_rdma._memory.device import driver
from osc_rdma._memory.device.driver import call

from ..harness import Batch, Bench
from ..results import NATIVE, OURS, Case, size_name
from ..windows import idle

Floats = NDArray[np.float32]


class DeviceArray:
    def __init__(self, values: Floats, pooled: bool = False) -> None:
        self.size, self.nbytes = values.size, values.nbytes
        self.address = int(call("cuMemAllocAsync", self.nbytes, 0) if pooled else call("cuMemAlloc", self.nbytes))
        described = {"shape": values.shape, "typestr": "<f4", "data": (self.address, False)}
        self.__cuda_array_interface__ = described | {"version": 3}
        copy(self.address, values.ctypes.data, self.nbytes)

    def take(self) -> Floats:
        """The values. This frees the array."""
        values = np.empty(self.size, np.float32)
        copy(values.ctypes.data, self.address, self.nbytes)
        call("cuMemFree", self.address)
        return values


def copy(to: int, source: int, nbytes: int, times: int = 1) -> None:
    cuda = driver.api()
    for _ in range(times):
        cuda.cuMemcpyAsync(to, source, nbytes, 0)
    call("cuStreamSynchronize", 0)


@contextmanager
def transfers(
    window_class: Any, comm: MPI.Intracomm, name: str, places: NDArray[np.intp], target: Any = 0, **how: Any
) -> Iterator[Batch]:
    """`places` are the target's elements. `how` may have `on_host`, `pooled`, and the `times` of a stream."""
    values, times, last, done = np.ones(len(places), np.float32), how.get("times", 1), comm.size - 1, 0
    initial = np.full(times * (places.max() + 1), 2, np.float32)
    memory = DeviceArray(initial, how.get("pooled", False))
    local: Any = values if how.get("on_host") else DeviceArray(values)
    if window_class is None:
        ends = memory.address, values.ctypes.data if local is values else local.address
        step: Callable[[], object] = partial(copy, *(ends[::-1] if name == "Get" else ends), values.nbytes, times)
    else:
        win = window_class.Create(memory, 4, comm=comm)
        operation, targets = getattr(win, name), [target] if times == 1 else range(0, initial.size, len(places))
        win.Lock_all()

        def step() -> None:
            for each in targets:
                operation(local, last, each)
            win.Flush(last)

    def batch(count: int) -> None:
        nonlocal done
        for _ in range(count):
            step()
        done += count

    yield batch if comm.rank == 0 else idle
    if window_class is not None:
        win.Unlock_all()
        win.Free()
    found, fetched, done = memory.take(), values if local is values else local.take(), comm.bcast(done)
    if window_class is not None and comm.rank == (0 if name == "Get" else last):
        initial.reshape(times, -1)[:, places] = {"Put": 1, "Get": 2, "Accumulate": 2 + done}[name]
        assert_array_equal(found, initial)
        assert_array_equal(fetched, 2 if name == "Get" else 1)


def run(bench: Bench) -> None:
    def compare(group: str, title: str, name: str, places: NDArray[np.intp], **how: Any) -> None:
        trial = partial(transfers, comm=bench.comm, name=name, places=places, **how)
        bench.compare(Case(group, title, nbytes=4 * len(places)), trial, per=how.get("times", 1))

    if not driver.exists():
        raise SystemExit("the suite `gpu` needs a CUDA driver")
    devices = list(driver.devices().values())
    bench.windows = {NATIVE: None, OURS: osc_rdma.Win}  # type: ignore[dict-item]
    with driver.within(call("cuDevicePrimaryCtxRetain", devices[bench.comm.rank % len(devices)])):
        for size in bench.choose(full=[8, 1 << 20, 64 << 20], quick=[8, 1 << 16]):
            places = np.arange(size // 4)
            for name in ("Put", "Get", "Accumulate"):
                compare(name, size_name(size), name, places)
            for name in ("Put", "Get"):
                compare(f"{name}, host buffer", size_name(size), name, places, on_host=True)
            compare("Put to a memory pool", size_name(size), "Put", places, pooled=True)
        compare("Put", "1 KiB, of 200 under one flush", "Put", np.arange(256), times=200)
        count = bench.choose(full=1024, quick=64)
        starts = 128 * np.random.default_rng(1).choice(16 * count, count, replace=False)
        column, rows = MPI.FLOAT.Create_vector(count, 1, count), MPI.FLOAT.Create_indexed_block(128, starts.tolist())
        for title, datatype, places in (
            (f"a column of {count}", column, count * np.arange(count)),
            (f"{count} rows of 512 B", rows, (starts[:, None] + np.arange(128)).ravel()),
        ):
            compare("Put with a datatype", title, "Put", places, target=(0, 1, datatype.Commit()))
            datatype.Free()
