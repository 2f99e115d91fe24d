"""What holds for the whole public interface."""

import inspect

import numpy as np
import pytest
from mpi4py import MPI
from support.windows import WORLD, fails_with

import osc_rdma
from osc_rdma import GlobalArray, Store, direct


def test_every_public_method_has_a_signature_and_help():
    with GlobalArray(4, ghosts=1) as a, Store.from_local([1]) as store:
        results = [a.reader(), a.take_async(0), a.update_ghosts_async(), store.take_async([0])]
        for pending in results[1:]:
            pending.wait()
    holders = [osc_rdma, osc_rdma.Win, osc_rdma.Transport, GlobalArray, Store, *map(type, results)]
    holders += [direct.Context, direct.Exposure, direct.Transfer]
    methods = [each for holder in holders for name, each in inspect.getmembers(holder, callable) if name[0] != "_"]
    assert len(methods) > 120
    assert [each for each in methods if not (inspect.signature(each) and inspect.getdoc(each))] == []
    assert inspect.signature(a.accumulate).parameters["op"].default is np.add


@pytest.mark.skipif(WORLD.size > 1, reason="torchrun's processes are worlds of one")
def test_under_torchrun_the_world_is_refused(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert osc_rdma.share(5) == 5
    monkeypatch.setenv("WORLD_SIZE", "8")
    calls = osc_rdma.share, osc_rdma.shared_zeros, osc_rdma.tasks, GlobalArray, GlobalArray.load, Store.from_local
    for call in (*calls, GlobalArray.from_local, lambda _: direct.Context()):
        with fails_with(MPI.ERR_COMM, "torchrun.*mpiexec -n 8 python -m osc_rdma --torchrun"):
            call(1)
    assert osc_rdma.share(5, MPI.COMM_SELF) == 5
