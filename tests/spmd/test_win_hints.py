"""Hints take effect, are reported as they are in effect, and are checked if they are our own."""

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.windows import WORLD, expose, fails_with, hinted, hints_of, host_comm

from osc_rdma import Win
from osc_rdma._launcher.replacement import Alloc_mem, Free_mem
from osc_rdma._system.native import NativeWin
from osc_rdma._transports.mpi import open_mpi


@pytest.mark.parametrize("alignment", [None, 256, 1 << 16])
def test_allocated_memory_is_aligned(alignment):
    hints = {"mpi_minimum_memory_alignment": str(alignment)} if alignment else {}
    with hinted(**hints) as info, expose("allocate", np.zeros(1001 + 2 * WORLD.rank, "u1"), info=info) as w:
        assert w.local.ctypes.data % (alignment or 64) == 0
        assert hints.items() <= hints_of(w.win).items()
        with w.epoch():
            w.win.Put(b"\x09", w.right)
        assert w.settled()[0] == 9


def test_noncontiguous_shared_segments_are_each_aligned():
    with (
        hinted(alloc_shared_noncontig="true") as info,
        expose("shared", np.full(3, host_comm().rank, "u1"), info=info) as w,
    ):
        assert hints_of(w.win)["alloc_shared_noncontig"] == "true"
        for rank in range(w.size):
            segment, _ = w.win.Shared_query(rank)
            assert (segment.address % 64, bytes(segment)) == (0, bytes([rank] * 3))


def test_the_standards_hints_are_reported():
    hints = {"accumulate_ordering": "none", "accumulate_ops": "same_op", "same_size": "true", "same_disp_unit": "true"}
    with hinted(**hints, unheard_of="1") as info:
        win = Win.Allocate(8, 1, info, WORLD)
    assert hints.items() <= hints_of(win).items()
    assert hints_of(win)["no_locks"] == "false"
    assert "unheard_of" not in hints_of(win)
    with hinted(accumulate_ops="same_op_no_op") as info:
        win.info = info
    assert (hints | {"accumulate_ops": "same_op_no_op"}).items() <= hints_of(win).items()
    win.Free()


def native_windows_may_use_rxd():
    """Collective."""
    if not (open_mpi.is_beneath() and WORLD.size > 1 and WORLD.allreduce(open_mpi.may_use_rxd(), MPI.LOR)):
        return False
    native = NativeWin.Create_dynamic(comm=WORLD)
    name = native.Get_name()
    native.Free()
    return name.startswith("rdma")


@pytest.mark.parametrize("accumulate", ["fragments", "native"])
def test_a_window_may_choose_its_transport_and_how_accumulates_travel(flavor, accumulate):
    expected = "fragments" if native_windows_may_use_rxd() else accumulate
    with (
        hinted(osc_rdma_transports="mpi", osc_rdma_accumulate=accumulate) as info,
        expose(flavor, np.zeros(300, "i8"), info=info) as w,
    ):
        assert w.transports == {"mpi" if w.size > 1 else "shm"}  # a rank alone needs no transport
        assert hints_of(w.win)["osc_rdma_accumulate"] == expected or w.size == 1
        ones, ticket = np.ones(299, "i8"), np.zeros(1, "i8")
        with w.epoch():
            w.win.Accumulate(ones, 0, w.at(0, 1))
            w.win.Fetch_and_op(ones[:1], ticket, 0, w.at(0))
        assert sorted(w.comm.allgather(ticket[0])) == list(range(w.size))
        assert_array_equal(w.settled(), w.size if w.rank == 0 else 0)


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_narrow_sums_wrap_on_mpi_unless_native_accumulates_are_asked_for(flavor, dtype):
    """Open MPI's own saturate, in runs that are long enough for its vector instructions."""
    initial = np.full(256, np.iinfo(dtype).max - 55, dtype)
    added = np.full(256, 100, dtype)
    with hinted(osc_rdma_transports="mpi", osc_rdma_accumulate="auto") as info, expose(flavor, initial, info=info) as w:
        assert hints_of(w.win)["osc_rdma_accumulate"] != "native"
        with w.epoch():
            w.win.Accumulate(added, w.right, w.at(w.right))
        assert_array_equal(w.settled(), initial + added)


def test_fragments_may_be_forced_on_any_transport(flavor):
    with hinted(osc_rdma_accumulate="fragments") as info, expose(flavor, np.zeros(70_001, "i2"), info=info) as w:
        ones = np.ones(w.scaled(70_000, 3000), "i2")
        with w.epoch():
            w.win.Accumulate(ones, 0, w.at(0, 1))
        assert_array_equal(w.settled()[: ones.size + 1], np.append(0, ones) * (w.size if w.rank == 0 else 0))


@pytest.mark.parametrize(
    ("key", "value", "valid"),
    [
        ("osc_rdma_transports", "smh", "shm"),
        ("osc_rdma_transports", "^cam", "cma"),
        ("osc_rdma_accumulate", "fragmnets", "fragments"),
        ("osc_rdma_checks", "lax", "lenient"),
        ("osc_rdma_native", "yes", "true"),
    ],
)
def test_a_bad_value_on_one_rank_names_the_valid_ones_on_all(key, value, valid):
    with hinted(**({key: value} if WORLD.rank == 0 else {})) as info, fails_with(MPI.ERR_INFO_VALUE, valid):
        Win.Allocate(8, 1, info, WORLD)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("accumulate_ops", "same_ops"),
        ("accumulate_ordering", "rar;waw"),
        ("no_locks", "1"),
        ("same_disp_unit", "True"),
        ("alloc_shared_noncontig", "maybe"),
        ("mpi_accumulate_granularity", "-1"),
        ("mpi_minimum_memory_alignment", "48"),
        ("mpi_minimum_memory_alignment", "wide"),
    ],
)
def test_a_standard_hint_with_an_odd_value_is_ignored(key, value):
    plain = Win.Allocate(8, comm=WORLD)
    with hinted(**{key: value}, same_size="true") as info:
        created = Win.Allocate(8, 1, info, WORLD)
        expected = hints_of(plain) | {"same_size": "true"}
        plain.Set_info(info)
        memory = Alloc_mem(8, info)
    assert hints_of(created) == hints_of(plain) == expected
    assert (len(memory), memory.address % 64) == (8, 0)
    Free_mem(memory)
    created.Free()
    plain.Free()


def test_set_info_refuses_a_bad_value_of_our_own_and_changes_nothing():
    win = Win.Allocate(8)
    before = hints_of(win)
    with hinted(same_size="true", osc_rdma_checks="lax") as info, fails_with(MPI.ERR_INFO_VALUE, "strict or lenient"):
        win.Set_info(info)
    assert hints_of(win) == before
    win.Free()
