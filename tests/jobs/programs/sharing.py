"""What `share` and `shared_zeros` cost, and other libraries' objects."""

import contextlib
import gc
import resource
import tempfile
from pathlib import Path

import numpy as np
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


def scipy_and_pandas():
    import pandas as pd
    from scipy import sparse

    matrix, own = shared(lambda: sparse.csr_array(np.tri(40)))
    assert_array_equal(matrix @ np.arange(40), own @ np.arange(40))
    assert all(is_shared(each.ctypes.data) for each in (matrix.data, matrix.indices, matrix.indptr))
    columns = {"x": np.arange(9.0), "n": np.arange(9), "when": np.arange(9).astype("M8[s]"), "word": list("abcabcabc")}
    frame, own = shared(lambda: pd.DataFrame(columns).astype({"word": "category"}))
    pd.testing.assert_frame_equal(frame, own)
    assert frame.groupby("word", observed=True).x.sum().tolist() == [9, 12, 15]
    assert all(is_shared(frame[name].to_numpy().ctypes.data) for name in ("x", "n", "when"))


def tensors():
    import torch

    def make():
        torch.manual_seed(0)
        grid = torch.arange(12.0).reshape(3, 4)
        turned = torch.tensor([1 + 2j]).conj()
        return [grid, grid.T[1:], grid.bfloat16(), grid > 3, grid[1, 1], turned, grid.clone().requires_grad_()]

    got, own = shared(make)
    for tensor, expected in zip(got, own, strict=True):
        torch.testing.assert_close(tensor, expected, rtol=0, atol=0)
        assert (tensor.requires_grad, tensor.is_leaf) == (expected.requires_grad, True)
        assert is_shared(tensor.data_ptr())
    (model, sparse, empty), _ = shared(lambda: (torch.nn.Linear(3, 2), torch.eye(3).to_sparse(), torch.empty(0, 2)))
    model(torch.ones(3)).sum().backward()
    assert is_shared(model.weight.data_ptr()) and model.weight.grad.tolist() == [[1.0] * 3] * 2
    assert (sparse.to_dense().trace(), empty.shape) == (3, (0, 2))


def returned():
    size = 200 * MIB
    osc_rdma.share(0)
    gc.disable()  # no cycle may hold the memory
    before, usage = shared_on_host(), Usage.now()
    for make in (
        lambda: osc_rdma.share([np.broadcast_to(np.uint8(0), size)])[0],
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
    before = Usage.now()
    for kind, limit, text in [
        (resource.RLIMIT_AS, status_bytes("VmSize") + 32 * MIB, "ulimit -v"),
        (resource.RLIMIT_FSIZE, 32 * MIB, "ulimit -f"),
    ]:
        with contextlib.ExitStack() as stack:
            if WORLD.rank == LAST:
                stack.callback(resource.setrlimit, kind, usual := resource.getrlimit(kind))
                resource.setrlimit(kind, (limit, usual[1]))
            with fails_with(MPI.ERR_NO_MEM, text):
                osc_rdma.share(np.broadcast_to(0.0, 16 * MIB))
            with fails_with(MPI.ERR_NO_MEM, text):
                osc_rdma.shared_zeros(16 * MIB)
    assert before.growth().descriptors == 0
    assert osc_rdma.share(np.ones(1)) == 1


play(scipy_and_pandas, tensors, returned, no_communicator_leaks, over_2_gib, shortage)
