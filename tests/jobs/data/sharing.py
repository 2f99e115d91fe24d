"""What `share` and `shared_zeros` cost, and other libraries' objects."""

import contextlib
import gc
import pickle
import resource
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.process import MIB, Usage, is_shared, shared_on_host, status_bytes
from support.scenarios import play
from support.windows import WORLD, fails_with

import osc_rdma

LAST = WORLD.size - 1


def shared(make):
    """The shared object and a private one."""
    return osc_rdma.share(make() if WORLD.rank == LAST else None, root=LAST), make()


@contextlib.contextmanager
def limited_to(kind, limit):
    """On the last rank."""
    usual = resource.getrlimit(kind)
    resource.setrlimit(kind, (limit, usual[1]) if WORLD.rank == LAST else usual)
    try:
        yield
    finally:
        resource.setrlimit(kind, usual)


def scipy_and_pandas():
    import pandas as pd
    from scipy import sparse

    matrix, own = shared(lambda: sparse.csr_array(np.tri(40)))
    assert_array_equal(matrix @ np.arange(40), own @ np.arange(40))
    assert all(is_shared(each.ctypes.data) for each in (matrix.data, matrix.indices, matrix.indptr))
    for kind in (sparse.csr_array, sparse.csc_matrix):
        factor = kind(sparse.random(4000, 4000, 0.006, random_state=0))
        given = factor @ factor  # with unsorted indices
        given.label, order = "product", given.indices.copy()
        matrix, before = osc_rdma.share(given), status_bytes("RssAnon")
        total = matrix.sum()
        assert status_bytes("RssAnon") - before < matrix.data.nbytes / 4
        assert (type(matrix), matrix.label, np.array_equal(given.indices, order)) == (kind, "product", True)
        assert np.isclose(total, given.sum()) and (matrix != given).nnz == 0
    for dtype, total in (("u1", 400), ("?", 2), ("f8", 400)):
        twice = sparse.csr_array((np.full(2, 200).astype(dtype), [0, 0], [0, 2]), (1, 1))
        assert osc_rdma.share(twice) @ np.ones(1) == total
    columns = {"x": np.arange(9.0), "n": np.arange(9), "when": np.arange(9).astype("M8[s]"), "word": list("abcabcabc")}
    frame, own = shared(lambda: pd.DataFrame(columns).astype({"word": "category"}))
    pd.testing.assert_frame_equal(frame, own)
    assert frame.groupby("word", observed=True).x.sum().tolist() == [9, 12, 15]
    assert all(is_shared(frame[name].to_numpy().ctypes.data) for name in ("x", "n", "when"))
    frame, top, column = osc_rdma.share([own, own[:5], own.x])
    frame.loc[0, "x"] = -1
    assert (top.x[0], column[0], is_shared(column.to_numpy().ctypes.data)) == (0, 0, True)


def own_pickler():
    from numba import cloudpickle

    table = np.arange(MIB // 2)
    MPI.pickle.__init__(cloudpickle.dumps, cloudpickle.loads)
    look_up, masked = osc_rdma.share((lambda: table, np.ma.masked_less(table + 1, 3)))
    MPI.pickle.__init__()
    assert_array_equal(look_up(), table)
    assert masked[:3].tolist() == [None, None, 3]
    assert all(is_shared(each.ctypes.data) and each.flags.writeable for each in (look_up(), masked.data, masked.mask))


def tensors():
    import torch

    tensor_bounds()
    tied_tensors()

    def make():
        torch.manual_seed(0)
        grid = torch.arange(12.0).reshape(3, 4)
        turned = torch.tensor([1 + 2j, 3j]).conj()
        return [grid, grid.T[1:], grid.bfloat16(), grid > 3, grid[1, 1], turned, grid.clone().requires_grad_()]

    got, own = shared(make)
    for tensor, expected in zip(got, own, strict=True):
        torch.testing.assert_close(tensor, expected, rtol=0, atol=0)
        assert (tensor.requires_grad, tensor.is_leaf) == (expected.requires_grad, True)
        assert is_shared(tensor.data_ptr()) == (tensor.numel() > 1)
    assert osc_rdma.share(torch.ones(1)).resize_(5).shape == (5,)
    (model, sparse, empty), _ = shared(lambda: (torch.nn.Linear(3, 2), torch.eye(3).to_sparse(), torch.empty(0, 2)))
    model(torch.ones(3)).sum().backward()
    assert is_shared(model.weight.data_ptr()) and model.weight.grad.tolist() == [[1.0] * 3] * 2
    assert (sparse.to_dense().trace(), empty.shape) == (3, (0, 2))
    start = model.weight.detach().clone()
    torch.optim.SGD(model.parameters(), lr=WORLD.rank).step()
    WORLD.Barrier()
    torch.testing.assert_close(model.weight.detach(), start - WORLD.rank)
    large = torch.empty(16 * MIB)
    with limited_to(resource.RLIMIT_DATA, status_bytes("VmData") + 32 * MIB), fails_with(MPI.ERR_NO_MEM, "ulimit -d"):
        osc_rdma.share(large)
    MPI.pickle.__init__(lambda *args, **kwargs: pickle.dumps(*args, **kwargs), pickle.loads)
    weights, turned = osc_rdma.share([torch.ones(MIB), torch.arange(6).reshape(2, 3).T])
    assert is_shared(weights.data_ptr()) and weights.sum() == MIB and turned.tolist() == [[0, 3], [1, 4], [2, 5]]


def tied_tensors():
    import torch

    global Picture

    class Picture(torch.Tensor):
        pass

    weights = torch.arange(12.0).reshape(3, 4).bfloat16()
    picture = weights[1:].as_subclass(Picture)
    picture.mode = "grey"
    given = [weights, weights.detach(), weights.T, weights[0].expand(5, 4), picture]
    first, tied, turned, repeated, picture = osc_rdma.share(given)
    first[:2, 1] = -1
    assert [tied[1, 1], turned[1, 0], repeated[4, 1], picture[0, 1]] == [-1] * 4 and weights.min() == 0
    assert (type(picture), picture.mode, repeated.stride()) == (Picture, "grey", (0, 1))


def tensor_bounds():
    import torch

    win, values = osc_rdma.Win.Allocate(64, comm=MPI.COMM_SELF), torch.ones(4, dtype=torch.float64)
    win.Lock(0)
    for short in (values, values[2:], values.numpy()):
        with fails_with(MPI.ERR_BUFFER, "outside the local buffer of 32 bytes"):
            win.Get([short, 5, MPI.DOUBLE], 0)
    win.Get([values[:1], 3, MPI.DOUBLE], 0)
    win.Unlock(0)
    win.Free()
    assert values.tolist() == [0, 0, 0, 1]


def from_other_formats():
    """No rank makes a private copy."""
    import h5py
    import zarr

    whole = np.arange(8 * MIB).reshape(-1, 1024)
    with tempfile.TemporaryDirectory() as own:
        folder = Path(WORLD.bcast(own))
        if WORLD.rank == 0:
            np.save(folder / "a.npy", whole)
            zarr.save(folder / "a.zarr", whole)
            with h5py.File(folder / "a.h5", "w") as file:
                file.create_dataset("a", data=whole, chunks=(100, 300))
        WORLD.Barrier()
        for source in (folder / "a.npy", h5py.File(folder / "a.h5", locking=False)["a"], zarr.open(folder / "a.zarr")):
            tracemalloc.start()
            array = osc_rdma.share_array(source)
            assert tracemalloc.get_traced_memory()[1] < whole.nbytes / 2
            tracemalloc.stop()
            assert is_shared(array.ctypes.data) and np.array_equal(array, whole)
        WORLD.Barrier()


def returned():
    size = 200 * MIB
    osc_rdma.share(0)
    gc.disable()  # no cycle may hold the memory
    before, usage = shared_on_host(), Usage.now()
    for make in (
        lambda: osc_rdma.share([np.zeros(size, "u1")])[0],
        lambda: osc_rdma.shared_zeros(size, "u1"),
    ):
        view = make()[-10:]
        if WORLD.rank != LAST:
            del view
        assert 0.9 * size < shared_on_host(collect=False) - before < 1.2 * size
        if WORLD.rank == LAST:
            assert not view.any()
            del view
        assert shared_on_host(collect=False) - before < 0.1 * size
    assert usage.growth().descriptors == 0


def no_communicator_leaks():
    """MPICH has about 2,000."""
    kept = []
    for _ in range(1200):
        kept.append(MPI.COMM_SELF.Dup())
        assert osc_rdma.share(np.ones(1), kept[-1]) == 1


def over_2_gib():
    """From a mapped file, of which the root makes no private copy."""
    size = (1 << 31) + 4096
    with tempfile.TemporaryDirectory() as folder:
        source = None
        if WORLD.rank == LAST:
            path = Path(folder, "table.npy")
            np.lib.format.open_memmap(path, "w+", "u1", (size,))[[0, size // 2, -1]] = 1, 2, 3
            source = np.load(path, "r")
        resource.setrlimit(resource.RLIMIT_DATA, (status_bytes("VmData") + 300 * MIB,) * 2)
        table = osc_rdma.share(source, root=LAST)
    assert (type(table), table[[0, size // 2, -1]].tolist(), np.count_nonzero(table)) == (np.ndarray, [1, 2, 3], 3)


def shortage():
    osc_rdma.share(0)
    before, ones = Usage.now(), np.ones(16 * MIB)
    for kind, limit, text in [
        (resource.RLIMIT_AS, status_bytes("VmSize") + 32 * MIB, "ulimit -v"),
        (resource.RLIMIT_FSIZE, 32 * MIB, "ulimit -f"),
    ]:
        with limited_to(kind, limit):
            with fails_with(MPI.ERR_NO_MEM, text):
                osc_rdma.share(ones)
            with fails_with(MPI.ERR_NO_MEM, text):
                osc_rdma.shared_zeros(16 * MIB)
    with limited_to(resource.RLIMIT_DATA, status_bytes("VmData") + 32 * MIB):
        table = osc_rdma.share(ones)
    assert table.sum() == 16 * MIB
    with pytest.raises(ValueError, match="WRITEABLE"):
        table.flags.writeable = True
    del table
    assert before.growth().descriptors == 0
    assert osc_rdma.share(np.ones(1)) == 1


play(scipy_and_pandas, own_pickler, tensors, from_other_formats, returned, no_communicator_leaks, over_2_gib, shortage)
