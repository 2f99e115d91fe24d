"""Open MPI keeps a lock after it refuses a region, so we must refuse first. A stand-in plays its `ucx` windows."""

from unittest.mock import Mock

import pytest
from mpi4py import MPI

from osc_rdma._transports.interface import Capabilities, Memory, Reach, Role
from osc_rdma._transports.mpi import open_mpi


@pytest.mark.parametrize(("version", "limit"), [((4, 1, 6), 32), ((5, 0, 0), 48)])
def test_ucx_is_offered_only_as_many_regions_as_its_version_holds(monkeypatch, version, limit):
    native = Mock(model=MPI.WIN_UNIFIED, Get_name=lambda: "ucx window 3")
    monkeypatch.setattr(MPI, "get_vendor", lambda: ("Open MPI", version))
    monkeypatch.setattr(open_mpi.Windows, "dynamic_class", Mock(Create_dynamic=lambda comm: native))
    windows = open_mpi.Windows(Mock(team=Mock(native_windows=0), capabilities=Capabilities(Reach.ANY)), False)
    windows.register(Memory(Role.REGIONS, 0, 0))
    for page in range(1, limit + 1):
        windows.register(Memory(Role.REGION, 4096 * page, 8))
    with pytest.raises(MPI.Exception, match=f"holds {limit} regions"):
        windows.register(Memory(Role.REGION, 4096 * (limit + 1), 8))
    assert native.Attach.call_count == limit
