"""C code can't use a window of ours, and is told so; `osc_rdma_native` makes one that it can use."""

import warnings

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support import native
from support.windows import WORLD, expose, fails_with, hinted, host_comm, locked

from osc_rdma import Win

ADVICE = "C or Fortran.*osc_rdma_native=true"


class Derived(Win):
    pass


def test_calls_from_c_fail_on_the_handle(any_flavor):
    with expose(any_flavor, np.zeros(8, "u1")) as w:
        with pytest.warns(RuntimeWarning, match=ADVICE):
            handles = [w.win.handle, MPI._handleof(w.win), native.Handle.from_address(MPI._addressof(w.win)).value]
        for handle in handles:
            typed = native.Handle(handle)
            codes = [native.shared_query(handle, rank)[0] for rank in (0, w.rank, MPI.PROC_NULL)]
            codes.append(native.LIBRARY.MPI_Win_lock(MPI.LOCK_SHARED, 0, 0, typed))
            codes.append(native.LIBRARY.MPI_Win_lock_all(0, typed))
            codes.append(native.LIBRARY.MPI_Win_fence(0, typed))
            codes += [native.put(handle, b"x", 0, at) for at in (0, w.local.ctypes.data)]
            assert MPI.SUCCESS not in codes
        with w.epoch():
            w.win.Put(b"\x07", w.right, w.at(w.right, 1))
        assert_array_equal(w.settled(), [0, 7, 0, 0, 0, 0, 0, 0])


def test_only_handing_out_a_handle_warns_and_names_the_callers_line():
    win, keyval = Win.Allocate(8, comm=WORLD), Win.Create_keyval()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        win.Set_attr(keyval, 1)
        win.Set_errhandler(MPI.ERRORS_RETURN)
        assert win == Win(win)
        assert Win().handle == MPI.WIN_NULL.handle
        assert not caught
        assert Win.fromhandle(win.handle) == Win.f2py(win.py2f()) == win
    assert [(each.category, each.filename) for each in caught] == [(RuntimeWarning, __file__)] * 2
    win.Free()
    Win.Free_keyval(keyval)


@pytest.mark.filterwarnings("ignore:an osc_rdma window:RuntimeWarning")
@pytest.mark.parametrize("cls", [Win, Derived])
@pytest.mark.parametrize(("make", "ask"), [("fromhandle", "handle"), ("f2py", "py2f"), ("fromint", "toint")])
def test_a_handle_gives_the_class_that_was_asked(cls, make, ask):
    try:
        null = MPI.WIN_NULL.handle if ask == "handle" else getattr(MPI.WIN_NULL, ask)()
    except (AttributeError, NotImplementedError):
        pytest.skip("there are no integer handles here")
    win = Win.Allocate(8)
    found = [getattr(cls, make)(handle) for handle in (null, win.handle if ask == "handle" else getattr(win, ask)())]
    assert [type(each) for each in found] == [cls, cls]
    assert found == [MPI.WIN_NULL, win]
    win.Free()


@pytest.mark.filterwarnings("error")
def test_c_code_can_query_a_window_that_is_kept_native():
    with hinted(osc_rdma_native="true") as info:
        win = Derived.Allocate_shared(24, 8, info, host_comm())
    assert type(win) is Derived
    assert win.handle == MPI._handleof(win)
    for rank in range(host_comm().size):
        assert native.shared_query(win.handle, rank) == (MPI.SUCCESS, win.Shared_query(rank)[0].address, 24)
    assert (win.attrs, win.flavor) == ((MPI.Get_address(memoryview(win)), 24, 8), MPI.WIN_FLAVOR_SHARED)
    with fails_with(MPI.ERR_WIN, "native"):
        win.stats()
    win.Free()
    assert not win


@pytest.mark.parametrize("call", ["Allocate", "Create", "Create_dynamic"])
def test_a_window_that_is_kept_native_works_with_ranks_that_use_the_native_class(call):
    cls, local = (MPI.Win if WORLD.rank % 2 else Win), np.zeros(1, "i8")
    with hinted(osc_rdma_native="true") as info:
        win = getattr(cls, call)(*{"Allocate": [8], "Create": [local]}.get(call, []), info=info, comm=WORLD)
    assert type(win) is cls
    if call == "Create_dynamic":
        win.Attach(local)
    elif call == "Allocate":
        local = np.frombuffer(win.tomemory(), "i8", 1)
    starts = WORLD.allgather(MPI.Get_address(local) if call == "Create_dynamic" else 0)
    right, value = (WORLD.rank + 1) % WORLD.size, np.array([WORLD.rank + 1])
    with locked(win, right):
        win.Put(value, right, starts[right])
    WORLD.Barrier()
    with locked(win, WORLD.rank):
        assert local[0] == (WORLD.rank - 1) % WORLD.size + 1
    if call == "Create_dynamic":
        win.Detach(local)
    win.Free()
