"""A GlobalArray from and to zarr and HDF5, and their arrays in a Store."""

import sys
from pathlib import Path

import h5py
import numpy as np
import zarr
from numpy.testing import assert_array_equal
from support.reporting import finish
from support.windows import WORLD

from osc_rdma import GlobalArray, Store

folder, whole = Path(sys.argv[1]), np.arange(23 * 17.0).reshape(23, 17)
if WORLD.rank == 0:
    with h5py.File(folder / "in.h5", "w") as file:
        file.create_dataset("a", data=whole.astype(">f8"), chunks=(5, 4), compression="gzip")
    zarr.create_array(folder / "out.zarr", shape=whole.shape, dtype="f8", chunks=(2, 3), shards=(8, 6))
WORLD.Barrier()

with h5py.File(folder / "in.h5") as file, GlobalArray.from_array(file["a"], grid=(0, 0)) as a:
    assert_array_equal(a.local, whole[a.local_slices], strict=True)
    written, write = [], zarr.Array.__setitem__
    zarr.Array.__setitem__ = lambda self, slab, values: (written.append(slab), write(self, slab, values))
    a.write_to(zarr.open_array(folder / "out.zarr"))
    assert written
    assert all(rows.start % 8 == columns.start % 6 == 0 for rows, columns in written)
    assert WORLD.allreduce(sum(whole[slab].size for slab in written)) == whole.size

    a.write_to(private := zarr.zeros(whole.shape, chunks=(5, 5)))
    assert_array_equal(private[:], whole)

    if WORLD.rank == 1:
        with h5py.File(folder / "out.h5", "w") as out:
            a.write_to(out.create_dataset("a", whole.shape, "f8", chunks=True))
            assert_array_equal(out["a"][:], whole)
    else:
        a.write_to(None)

with GlobalArray.from_array(zarr.open_array(folder / "out.zarr")) as a:
    assert_array_equal(a[:], whole)

with h5py.File(folder / "in.h5") as file, Store.from_local([file, {"a": private}]) as store:
    private[:] = 0
    assert_array_equal([sample["a"] for sample in store], [whole] * len(store))


def refilled():
    for number in (1, 2):
        private[:] = number
        yield private, file["a"]


with h5py.File(folder / "in.h5") as file, Store.from_local(refilled()) as store:
    numbers, rows = (each.values for each in store.take([0, -1]))
    assert (numbers[[0, -1], 0].tolist(), rows.tolist()) == ([1, 2], 2 * whole.tolist())
finish()
