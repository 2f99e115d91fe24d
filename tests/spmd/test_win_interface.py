"""Everything else that MPI.Win offers: names, signatures, attributes, handlers, handles and Python's protocols."""

import copy
import inspect
import pickle
import weakref

import numpy as np
import pytest
from mpi4py import MPI
from support.windows import WORLD, expose, fails_with, locked

from osc_rdma import Win

PUBLIC = [name for name in vars(MPI.Win) if not name.startswith("_")]
FLAVOR_CODES = {
    "allocate": MPI.WIN_FLAVOR_ALLOCATE,
    "shared": MPI.WIN_FLAVOR_SHARED,
    "create": MPI.WIN_FLAVOR_CREATE,
    "dynamic": MPI.WIN_FLAVOR_DYNAMIC,
}


@pytest.fixture
def win():
    made = Win.Allocate(16, 4, comm=WORLD)
    yield made
    made.free()


def test_no_public_name_is_left_to_the_native_class():
    assert issubclass(Win, MPI.Win)
    needs_no_window = {"Create_keyval", "Free_keyval", "Create_errhandler"}
    inherited = {name for name in PUBLIC if inspect.getattr_static(Win, name) is vars(MPI.Win)[name]}
    assert inherited <= needs_no_window


def _parameters(method):
    return [parameter for parameter in inspect.signature(method).parameters.values() if parameter.name != "self"]


def test_signatures_match_the_native_class():
    for name in PUBLIC:
        if not callable(getattr(MPI.Win, name)):
            assert inspect.isdatadescriptor(inspect.getattr_static(Win, name)), name
            continue
        native, ours = _parameters(getattr(MPI.Win, name)), _parameters(getattr(Win, name))
        assert [(p.name, p.kind) for p in ours] == [(p.name, p.kind) for p in native], name
        for mine, theirs in zip(ours, native, strict=True):
            assert (mine.default is mine.empty) == (theirs.default is theirs.empty), name
            assert mine.default is ... or mine.default == theirs.default, f"{name}({mine.name})"


def test_predefined_attributes_describe_the_window(any_flavor):
    with expose(any_flavor, np.zeros(WORLD.rank + 1)) as w:
        code = FLAVOR_CODES[any_flavor.partition("-")[0]]
        memory = (0, 0, 1) if code == MPI.WIN_FLAVOR_DYNAMIC else (w.local.ctypes.data, w.local.nbytes, 1)
        assert w.win.attrs == tuple(map(w.win.Get_attr, (MPI.WIN_BASE, MPI.WIN_SIZE, MPI.WIN_DISP_UNIT))) == memory
        assert w.win.flavor == w.win.Get_attr(MPI.WIN_CREATE_FLAVOR) == code
        assert w.win.model == w.win.Get_attr(MPI.WIN_MODEL) == MPI.WIN_UNIFIED


def test_the_delete_callback_sees_each_value_that_goes(win):
    deleted, value = [], object()
    keyval = Win.Create_keyval(delete_fn=lambda owner, key, old: deleted.append((owner == win, key, old)))
    assert win.Get_attr(keyval) is None
    win.Set_attr(keyval, value)
    assert win.Get_attr(keyval) is value
    win.Set_attr(keyval, "replacement")
    win.Delete_attr(keyval)
    assert win.Get_attr(keyval) is None
    win.Set_attr(keyval, "last")
    win.Free()
    assert deleted == [(True, keyval, old) for old in (value, "replacement", "last")]
    assert Win.Free_keyval(keyval) == MPI.KEYVAL_INVALID


def test_attributes_belong_to_one_window_and_may_be_plain_addresses(win):
    keyval, other = Win.Create_keyval(nopython=True), Win.Allocate(0)
    win.Set_attr(keyval, 4096)
    assert (win.Get_attr(keyval), other.Get_attr(keyval)) == (4096, None)
    other.Free()
    win.Delete_attr(keyval)
    Win.Free_keyval(keyval)


def test_invalid_and_predefined_keys_cannot_be_set(win):
    for keyval in (MPI.KEYVAL_INVALID, MPI.WIN_BASE):
        with fails_with(MPI.ERR_KEYVAL):
            win.Set_attr(keyval, 1)


def test_a_window_keeps_its_name(win):
    win.Set_name("halo")
    assert win.name == "halo"
    win.name = "größe"
    assert win.Get_name() == "größe"


def test_the_group_is_the_communicators(win):
    world = WORLD.Get_group()
    for group in (win.Get_group(), win.group, win.Get_group()):
        assert MPI.Group.Compare(group, world) == MPI.IDENT
        group.Free()
    world.Free()
    assert (win.group_size, win.group_rank) == (WORLD.size, WORLD.rank)


def test_an_error_handler_is_called_with_the_window_and_the_error(win):
    calls, default = [], win.Get_errhandler()
    assert default == MPI.ERRORS_RETURN
    handler = Win.Create_errhandler(lambda owner, code: calls.append((owner == win, MPI.Get_error_class(code))))
    win.Set_errhandler(handler)
    current = win.Get_errhandler()
    assert current == handler
    for each in (default, current, handler):
        each.Free()
    win.Call_errhandler(MPI.ERR_OTHER)
    with fails_with(MPI.ERR_RMA_SYNC):
        win.Unlock(0)
    assert calls == [(True, MPI.ERR_OTHER), (True, MPI.ERR_RMA_SYNC)]


def test_a_creation_error_goes_to_the_communicators_handler_on_every_rank():
    calls, comm = [], WORLD.Dup()
    handler = MPI.Comm.Create_errhandler(lambda owner, code: calls.append((owner == comm, MPI.Get_error_class(code))))
    comm.Set_errhandler(handler)
    with fails_with(MPI.ERR_SIZE):
        Win.Allocate(-1 if comm.rank == 0 else 8, comm=comm)
    with fails_with(MPI.ERR_DISP):
        Win.Create(None, 0, comm=comm)
    with pytest.raises(TypeError):
        Win.Allocate("8", comm=comm)
    assert calls == [(True, MPI.ERR_SIZE), (True, MPI.ERR_DISP)]
    handler.Free()
    comm.Free()


def test_the_window_is_a_buffer_over_its_own_memory(win):
    view, memory = memoryview(win), win.tomemory()
    assert isinstance(memory, MPI.buffer)
    assert (memory.address, len(memory), 4) == win.attrs
    assert (view.nbytes, view.format, view.readonly) == (16, "B", False)
    got = bytearray(4)
    with locked(win, WORLD.rank):
        view[4:8] = b"abcd"
        win.Get(got, WORLD.rank, 1)
    assert got == bytes(memory[4:8]) == b"abcd"


@pytest.mark.filterwarnings("ignore:an osc_rdma window:RuntimeWarning")
def test_copies_and_handles_lead_to_the_same_window(win):
    aliases = [Win(win), Win.fromhandle(win.handle), Win.fromhandle(win.tohandle()), Win.f2py(win.py2f())]
    for alias in aliases:
        assert alias == win
        assert (alias != win) is False
        assert alias.attrs == win.attrs
        alias.Lock(WORLD.rank)
        win.Unlock(WORLD.rank)


@pytest.mark.filterwarnings("ignore:an osc_rdma window:RuntimeWarning")
def test_integer_handles_lead_to_the_same_window(win):
    if not hasattr(MPI.Win, "toint"):
        pytest.skip("this mpi4py has no integer handles")
    try:
        MPI.WIN_NULL.toint()
    except NotImplementedError:
        pytest.skip("this MPI has no integer handles")
    assert Win.fromint(win.toint()) == win


@pytest.mark.filterwarnings("ignore:an osc_rdma window:RuntimeWarning")
def test_equality_and_truth_tell_windows_apart(win):
    other = Win.Allocate(0)
    assert win
    assert other
    assert win != other
    assert win.handle != other.handle
    assert win != MPI.WIN_NULL
    assert MPI.WIN_NULL != win
    assert win != "window"
    with pytest.raises(TypeError):
        _ = win < other
    other.Free()
    for null in (other, Win(), Win(MPI.WIN_NULL)):
        assert not null
        assert null == MPI.WIN_NULL
        assert null.handle == MPI.WIN_NULL.handle
        null.free()


def test_only_a_null_window_can_be_pickled_or_cloned(win):
    for clone in (copy.copy, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))):
        assert clone(Win()) == MPI.WIN_NULL
        with pytest.raises(ValueError, match=r"serialize|pickle"):
            clone(win)


def test_a_window_may_be_weakly_referenced():
    win = Win.Allocate(8)
    reference = weakref.ref(win)
    assert reference() is win
    win.Free()
    del win
    assert reference() is None


def test_a_subclass_gets_its_own_instances_and_overrides():
    class Counting(Win):
        puts = 0

        def Put(self, *arguments):
            self.puts += 1
            super().Put(*arguments)

    for win in (Counting.Create_dynamic(), Counting.Allocate_shared(1), Counting.Create(None)):
        assert type(win) is Counting
        win.Free()
    win = Counting.Allocate(1)
    with locked(win, 0):
        win.Put(b"x", 0)
    assert (win.puts, bytes(win.tomemory())) == (1, b"x")
    win.Free()


@pytest.mark.parametrize("state", ["null", "freed", "freed through a copy"])
def test_every_use_of_a_null_window_raises(state):
    win = Win() if state == "null" else Win.Allocate(8)
    if state != "null":
        (win if state == "freed" else Win(win)).Free()
    word = np.zeros(1, "i8")
    samples = dict.fromkeys(["origin", "result", "compare", "memory"], word)
    samples |= {"group": MPI.GROUP_EMPTY, "info": MPI.INFO_ENV, "errhandler": MPI.ERRORS_RETURN, "name": "name"}
    samples |= {"keyval": MPI.WIN_BASE, "errorcode": MPI.ERR_OTHER}

    def error_class_of(name):
        try:
            member = getattr(win, name)
            if callable(member):
                member(*[samples.get(p.name, 0) for p in _parameters(member) if p.default is p.empty])
        except MPI.Exception as error:
            return error.Get_error_class()
        return None

    uses = {name for name in PUBLIC if not inspect.ismethod(getattr(MPI.Win, name))}  # not the class methods
    uses -= {"free", "handle", "tohandle", "py2f", "toint", "Get_name", "name"}
    assert win.name == "MPI_WIN_NULL"
    assert [name for name in uses if error_class_of(name) != MPI.ERR_WIN] == []
    with pytest.raises((MPI.Exception, BufferError)):
        memoryview(win)
