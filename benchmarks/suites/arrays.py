"""GlobalArray, with all ranks at work: random gathers of rows, and random accumulates.

The column "native" holds what a case is named after: NumPy on a private copy of the whole array, a native window with
one call for each index, or NumPy's sorting and `Alltoallv`. The indices change with each step.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.testing import assert_array_equal
from numpy.typing import NDArray

import osc_rdma

from ..harness import Batch, Bench
from ..results import Case
from ..windows import NativeWin

Array = NDArray[Any]
Gather = Callable[[Array], Array]
Accumulate = Callable[[Array, Array], object]
# Takes the whole array, which all ranks have and which they share evenly.
Way = Callable[[Array, MPI.Intracomm], AbstractContextManager[tuple[Gather, Accumulate]]]

ROWS, ROW_BYTES, GATHERED = 16384, 1024, 256
ACCUMULATES = (10_000, 1 << 20), (1_000_000, 1 << 14), (1_000_000, 1 << 20)  # how many a step, and into how many bins


@contextmanager
def global_array(whole: Array, comm: MPI.Intracomm) -> Iterator[tuple[Gather, Accumulate]]:
    with osc_rdma.GlobalArray.from_local(np.split(whole, comm.size)[comm.rank], comm) as array:
        yield array.__getitem__, array.accumulate


@contextmanager
def local_numpy(whole: Array, comm: MPI.Intracomm) -> Iterator[tuple[Gather, Accumulate]]:
    array = whole.copy()
    yield array.__getitem__, partial(np.add.at, array)


@contextmanager
def native_rma(whole: Array, comm: MPI.Intracomm) -> Iterator[tuple[Gather, Accumulate]]:
    part = np.split(whole, comm.size)[comm.rank]
    win = NativeWin.Allocate(part.nbytes, part.strides[0], comm=comm)
    np.frombuffer(win.tomemory(), part.dtype, part.size)[:] = part.ravel()

    def call_for_each(call: Callable[[Array, int, int], None], index: Array, rows: Array) -> Array:
        owners, places = np.divmod(index, len(part))
        for row, owner, place in zip(rows.reshape(len(index), -1), owners.tolist(), places.tolist(), strict=True):
            call(row, owner, place)
        win.Flush_all()
        return rows

    def gather(index: Array) -> Array:
        return call_for_each(win.Get, index, np.empty((len(index), *part.shape[1:]), part.dtype))

    win.Lock_all()
    comm.Barrier()
    yield gather, partial(call_for_each, win.Accumulate)
    win.Unlock_all()
    win.Free()


@contextmanager
def alltoallv(whole: Array, comm: MPI.Intracomm) -> Iterator[tuple[Gather, Accumulate]]:
    part = np.split(whole, comm.size)[comm.rank].copy()

    def exchange(rows: Array, sent: Array, received: Array) -> Array:
        result, width = np.empty((received.sum(), *rows.shape[1:]), rows.dtype), rows[:1].size
        comm.Alltoallv([rows, sent * width], [result, received * width])
        return result

    def send_places(index: Array) -> tuple[Array, Array, Array, Array]:
        owners = index // len(part)
        order = np.argsort(owners.astype(np.uint16), kind="stable")  # a radix sort
        sent, received = np.bincount(owners, minlength=comm.size), np.empty(comm.size, np.int64)
        comm.Alltoall(sent, received)
        return exchange(index[order], sent, received) - comm.rank * len(part), order, sent, received

    def gather(index: Array) -> Array:
        places, order, sent, received = send_places(index)
        result = np.empty((len(index), *part.shape[1:]), part.dtype)
        result[order] = exchange(part[places], received, sent)
        return result

    def accumulate(index: Array, values: Array) -> None:
        places, order, sent, received = send_places(index)
        np.add.at(part, places, exchange(values[order], sent, received))

    yield gather, accumulate


@contextmanager
def gathering(window_class: type[MPI.Win], comm: MPI.Intracomm, rival: Way) -> Iterator[Batch]:
    whole = np.arange((ROWS - ROWS % comm.size) * ROW_BYTES // 8).reshape(-1, ROW_BYTES // 8)
    indices = itertools.cycle(np.random.default_rng(comm.rank).integers(len(whole), size=(1000, GATHERED)))
    with (rival if window_class is NativeWin else global_array)(whole, comm) as (gather, _):

        def batch(count: int) -> None:
            for index in itertools.islice(indices, count):
                gather(index)

        yield batch
        index = next(indices)
        assert_array_equal(gather(index), whole[index])


@contextmanager
def accumulating(window_class: type[MPI.Win], comm: MPI.Intracomm, rival: Way, size: int, bins: int) -> Iterator[Batch]:
    expected, values = np.zeros(bins - bins % comm.size, np.int64), np.ones(size, np.int64)
    indices = np.random.default_rng(comm.rank).integers(len(expected), size=(max(2, bins // size), size))
    uses, turns = np.zeros(len(indices), np.int64), itertools.cycle(range(len(indices)))
    way = rival if window_class is NativeWin else global_array
    with way(expected, comm) as (gather, accumulate):

        def batch(count: int) -> None:
            for turn in itertools.islice(turns, count):
                accumulate(indices[turn], values)
                uses[turn] += 1

        yield batch
        np.add.at(expected, indices.ravel(), uses.repeat(size))
        if way is not local_numpy:
            comm.Allreduce(MPI.IN_PLACE, expected)
        assert_array_equal(gather(indices[0, :1000]), expected[indices[0, :1000]])


RIVALS = {"local NumPy": local_numpy, "native RMA": native_rma, "Alltoallv": alltoallv}


def run(bench: Bench) -> None:
    for name, rival in RIVALS.items():
        case = Case(f"gather {GATHERED} rows of 1 KiB", f"beside {name}")
        bench.compare(case, partial(gathering, comm=bench.comm, rival=rival))
    for size, bins in ACCUMULATES:
        for name, rival in RIVALS.items():
            if rival is not native_rma or size <= 10_000:  # a million calls would take seconds
                case = Case(f"{size:,} accumulates into {bins:,} bins", f"beside {name}")
                bench.compare(case, partial(accumulating, comm=bench.comm, rival=rival, size=size, bins=bins))
