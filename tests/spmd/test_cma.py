"""A short or failed transfer of `cma` is never taken for a success."""

import ctypes
import mmap

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.windows import describe, fails_with, hinted, locked, noise

from osc_rdma import Win

PAGE = mmap.PAGESIZE


@pytest.mark.parametrize("page", [0, 5], ids=["failed", "short"])
@pytest.mark.parametrize("call", ["Put", "Get"])
def test_a_cma_transfer_that_stops_at_a_protected_page_raises(neighbours, call, page):
    def protect(protection):
        address, size = ctypes.c_void_p(local.ctypes.data + page * PAGE), ctypes.c_size_t(PAGE)
        assert ctypes.CDLL(None).mprotect(address, size, protection) == 0
        neighbours.Barrier()

    local, buffer = np.frombuffer(mmap.mmap(-1, 8 * PAGE), "u1"), noise(8 * PAGE, 0)
    with hinted(osc_rdma_transports="shm,cma") as info:
        w = describe(Win.Create_dynamic(info, neighbours), local, local.ctypes.data, neighbours)
    if "cma" not in w.transports:
        w.win.Free()
        pytest.skip("cross-memory attach is denied here")
    w.win.Attach(local)
    protect(0)
    with locked(w.win, w.right), fails_with(MPI.ERR_OTHER, f"rank {w.right}"):
        getattr(w.win, call)(buffer, w.right, w.at(w.right))
        w.win.Flush(w.right)
    neighbours.Barrier()
    protect(mmap.PROT_READ | mmap.PROT_WRITE)
    with locked(w.win, w.right):
        w.win.Put(noise(8 * PAGE, 1), w.right, w.at(w.right))
    assert_array_equal(w.settled(), noise(8 * PAGE, 1))
    w.win.Detach(local)
    w.win.Free()
