"""GlobalArray's sources, targets, reductions, locks and batches from Python, with all ranks at work.

The column "native" holds what a case is named after. Files lie in the page cache.
"""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from mpi4py import MPI

from osc_rdma import GlobalArray

from ..harness import Batch, Bench
from ..results import Case
from ..windows import NativeWin

COLUMNS, ROWS_A_CHUNK = 64, 2048
Step = Callable[[GlobalArray, Path], Any]


def stored(folder: Path) -> Any:
    import zarr

    return zarr.open_array(folder / "a.zarr")


def read_own_rows(a: GlobalArray, source: Any) -> Any:
    return np.array(source[a.local_slice])


def write_own_rows(a: GlobalArray, folder: Path) -> None:
    """Only right where no chunk has rows of two ranks."""
    stored(folder)[a.local_slice] = a.local


def all_reduce(a: GlobalArray, _: Path) -> Any:
    a.comm.Allreduce(MPI.IN_PLACE, sums := a.local.sum(0))
    return sums


def update_row(a: GlobalArray, _: Path, by_row: bool) -> None:
    row = (a.local_slice.stop + 1) % len(a)
    with a.lock(row if by_row else None):
        a[row] = a[row]


def add_each(a: GlobalArray, _: Path) -> None:
    for turn in range(1000):
        a.accumulate((turn * 7919 % len(a), 0), 0.0)


def add_in_a_batch(a: GlobalArray, folder: Path) -> None:
    with a.batch():
        add_each(a, folder)


# By call and rival: the rival's step, and ours.
CALLS: dict[tuple[str, str], tuple[Step, Step]] = {
    ("from_array of .npy", "a copy of own rows from a memory map"): (
        lambda a, folder: read_own_rows(a, np.load(folder / "a.npy", "r")),
        lambda a, folder: GlobalArray.from_array(folder / "a.npy", a.comm).free(),
    ),
    ("from_array of zarr", "reading own rows"): (
        lambda a, folder: stored(folder)[a.local_slice],
        lambda a, folder: GlobalArray.from_array(stored(folder), a.comm).free(),
    ),
    ("write_to zarr", "writing own rows"): (write_own_rows, lambda a, folder: a.write_to(stored(folder))),
    ("save with boundary", "save without"): (
        lambda a, folder: a.save(folder / "b.npy"),
        lambda a, folder: a.save(folder / "b.npy", boundary=True),
    ),
    ("reduce over rows", "NumPy and Allreduce"): (all_reduce, lambda a, _: a.reduce(np.add, 0)),
    ("np.sum", "fetching all"): (lambda a, _: a[:].sum(), lambda a, _: np.sum(a)),
    ("np.take", "fetching all"): (lambda a, _: a[:].take([1, -1]), lambda a, _: np.take(a, [1, -1])),
    ("lock a row, read and write it", "the whole lock"): (
        partial(update_row, by_row=False),
        partial(update_row, by_row=True),
    ),
    ("1,000 additions in a batch", "no batch"): (add_each, add_in_a_batch),
}


@contextmanager
def calling(window_class: type[MPI.Win], comm: MPI.Intracomm, call: tuple[str, str], rows: int) -> Iterator[Batch]:
    folder, step = Path(comm.bcast(comm.rank or tempfile.mkdtemp())), CALLS[call][window_class is not NativeWin]
    part = np.random.default_rng(comm.rank).integers(100, size=(rows, COLUMNS)) * 1.0
    with GlobalArray.from_local(part, comm, ghosts=(1, 0)) as a:
        a.save(folder / "a.npy")
        if "zarr" in call[0]:
            import zarr

            if comm.rank == 0:
                zarr.create_array(
                    folder / "a.zarr", shape=a.shape, dtype=a.dtype, chunks=(min(rows, ROWS_A_CHUNK), COLUMNS)
                )
            comm.Barrier()
            a.write_to(stored(folder))

        def batch(count: int) -> None:
            for _ in range(count):
                step(a, folder)

        yield batch
        a.sync()
        assert (a.local == part).all()
    if comm.rank == 0:
        shutil.rmtree(folder)


def run(bench: Bench) -> None:
    for call in CALLS:
        for rows, size in ((16, "8 KiB"), (65536, "32 MiB")) if "zarr" not in call[0] or find_spec("zarr") else ():
            case = Case(f"{call[0]}, beside {call[1]}", f"{size} a rank")
            bench.compare(case, partial(calling, comm=bench.comm, call=call, rows=rows), repeats=3)
