"""Buffer and target specifications mean what they mean to the native window, and are rejected alike."""

import array
import ctypes
import decimal

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.windows import expose, locked

from osc_rdma import Win
from osc_rdma._launcher.replacement import Alloc_mem, Free_mem


class DLPackOnly:
    def __init__(self, values):
        self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__


def _ints():
    return np.arange(1, 7, dtype="i")


def _read_only(values):
    values.flags.writeable = False
    return values


FORMS = {
    "bytes": lambda: b"abcdef",
    "bytearray": lambda: bytearray(b"abcdef"),
    "memoryview": lambda: memoryview(_ints())[2:],
    "array": lambda: array.array("d", [1.5, 2.5]),
    "ctypes array": lambda: (ctypes.c_short * 3)(1, 2, 3),
    "ctypes scalar": lambda: ctypes.c_double(2.5),
    "MPI buffer": lambda: MPI.buffer(_ints()),
    "DLPack": lambda: DLPackOnly(_ints()),
    **{f"dtype {code}": lambda code=code: _ints().astype(code) for code in "?bBhHiIlLqQfdFD"},
    "long double": lambda: np.frombuffer(bytearray(range(32)), "g"),
    "NumPy scalar": lambda: np.float64(2.5),
    "no dimensions": lambda: np.array(5),
    "C order": lambda: _ints().reshape(2, 3),
    "Fortran order": lambda: _ints().reshape(2, 3).T,
    "array subclass": lambda: _ints().view(np.recarray),
    "unaligned": lambda: np.frombuffer(bytearray(range(17)), "i", 4, 1),
    "read-only": lambda: _read_only(_ints()),
    "type": lambda: [_ints(), MPI.SHORT],
    "type code": lambda: [_ints(), "h"],
    "tuple": lambda: (_ints(), MPI.INT),
    "count": lambda: [_ints(), 2],
    "count and type": lambda: [_ints(), 3, MPI.INT],
    "NumPy count": lambda: [_ints(), np.int64(3), MPI.INT],
    "absent count": lambda: [_ints(), None, MPI.INT],
    "absent type": lambda: [_ints(), 2, None],
    "count and displacement": lambda: [_ints(), (2, 3), MPI.INT],
    "displacement only": lambda: [_ints(), (None, 4), MPI.INT],
    "four items": lambda: [_ints(), 2, 1, MPI.INT],
    "none": lambda: [None, 0, MPI.INT],
    "bottom": lambda: [MPI.BOTTOM, 0, MPI.INT],
    "bare none": lambda: None,
    "number": lambda: 5,
    "text": lambda: "text",
    "list of numbers": lambda: [1, 2, 3],
    "empty list": lambda: [],
    "one item": lambda: [_ints()],
    "five items": lambda: [_ints(), 1, 0, MPI.INT, None],
    "strided": lambda: _ints()[::2],
    "swapped": lambda: _ints().astype(np.dtype("i").newbyteorder()),
    "records": lambda: np.zeros(2, "i,d"),
    "dates": lambda: _ints().astype("M8[s]"),
    "dates and type": lambda: [_ints().astype("M8[s]"), MPI.INT64_T],
    "unknown type code": lambda: [_ints(), "no such code"],
    "not a type": lambda: [_ints(), 2, 3.5],
    "fractional count": lambda: [_ints(), 1.5, MPI.INT],
    "negative count": lambda: [_ints(), -1, MPI.INT],
    "negative displacement": lambda: [_ints(), (1, -1), MPI.INT],
    "displacement past the end": lambda: [_ints(), (None, 7), MPI.INT],
    "ragged length": lambda: [bytearray(7), MPI.INT],
}
TARGETS = [None, 8, np.array(8), np.int64(8), True, (), [4], (4, 6), (4, 6, MPI.INT), [4, 6, "i"], (0, 24, MPI.BYTE)]
BAD_TARGETS = [
    np.array([8]),
    np.array(8.0),
    np.False_,
    1.5,
    "0",
    (1.5,),
    (0, None),
    (0, 6, 7),
    (0, 6, MPI.INT, 0),
    1 << 70,
]


@pytest.fixture(scope="module")
def outcomes():
    """Runs an action on the native window and on ours: the exception's type, and the memory afterwards."""
    windows = [cls.Allocate(128) for cls in (MPI.Win, Win)]

    def outcome(win, action):
        memory = np.frombuffer(win.tomemory(), "u1", 128)
        with locked(win, 0):
            memory[:] = np.arange(128) % 2
            try:
                result = action(win)
            except Exception as error:
                result = type(error)
        return result, memory.tolist()

    yield lambda action: [outcome(win, action) for win in windows]
    for win in windows:
        win.Free()


def _contents(form):
    buffer = form[0] if isinstance(form, list | tuple) else form
    return None if buffer is None or buffer is MPI.BOTTOM else bytes(MPI.buffer(buffer))


@pytest.mark.parametrize("call", ["Put", "Get"])
def test_buffer_forms_behave_as_on_the_native_window(outcomes, call):
    for name, make in FORMS.items():

        def transfer(win, make=make):
            form = make()
            getattr(win, call)(form, 0, 16)
            win.Flush(0)
            return _contents(form)

        native, ours = outcomes(transfer)
        assert ours == native, name


def test_target_forms_behave_as_on_the_native_window(outcomes):
    source = _ints()
    for target in TARGETS + BAD_TARGETS:
        native, ours = outcomes(lambda win, target=target: win.Put(source, 0, target))
        assert ours == native, target


def test_bad_arguments_raise_what_the_native_window_raises(outcomes):
    one, two, other = np.ones(1, "i"), np.ones(2, "i"), np.ones(1, "d")
    frozen = _read_only(np.ones(1, "i"))
    mistakes = [
        lambda win: win.Put(one),
        lambda win: win.Put(one, "0"),
        lambda win: win.Put(one, 1 << 40),
        lambda win: win.Put(one, 0, 0, 0),
        lambda win: win.Put(one, 0, rank=0),
        lambda win: win.Put(one, 0, target_rank=0),
        lambda win: win.Accumulate(one, 0, op="sum"),
        lambda win: win.Accumulate(one, 0, op=None),
        lambda win: win.Rget(frozen, 0),
        lambda win: win.Get_accumulate(one, frozen, 0),
        lambda win: win.Fetch_and_op(one, frozen, 0),
        lambda win: win.Fetch_and_op(two, one, 0),
        lambda win: win.Fetch_and_op(one, two, 0),
        lambda win: win.Fetch_and_op(one, other, 0),
        lambda win: win.Fetch_and_op(one, one, 0, None),
        lambda win: win.Compare_and_swap(one, one, frozen, 0),
        lambda win: win.Compare_and_swap(one, two, one, 0),
        lambda win: win.Compare_and_swap(one, other, one, 0),
        lambda win: win.Flush(None),
        lambda win: win.Post([0]),
        lambda win: win.Set_info({}),
        lambda win: win.Set_errhandler(None),
        lambda win: type(win).Allocate(8, comm=None),
        lambda win: type(win).Allocate(8, info=None),
    ]
    for number, mistake in enumerate(mistakes):
        native, ours = outcomes(mistake)
        assert issubclass(native[0], Exception)
        assert ours == native, f"mistake {number}"


class OnlyInt:
    def __int__(self):
        return 0


class OnlyIndex:
    def __index__(self):
        return 0


ZEROS = [0.0, 0.9, np.float32(0), np.float64(0), np.uint8(0), False, np.False_, np.array(0), np.array(0.0)]
ZEROS += [decimal.Decimal(0), OnlyInt(), OnlyIndex()]
NO_INTEGERS = ["0", b"0", None, 0j, [0], np.zeros(2, "i"), float("nan"), float("inf"), 1 << 70]


def _type_raised(call, *arguments):
    try:
        call(*arguments)
    except Exception as error:
        return type(error)
    return None


@pytest.mark.parametrize("number", ZEROS + NO_INTEGERS, ids=lambda number: type(number).__name__)
def test_numbers_are_converted_as_by_the_native_window(outcomes, number):
    one, result = np.ones(1, "i"), np.zeros(1, "i")
    uses = [
        lambda win: win.Put(one, number),
        lambda win: win.Put(one, 0, number),
        lambda win: win.Put(one, 0, (number, 1)),
        lambda win: win.Put([one, number, MPI.INT], 0),
        lambda win: win.Put([one, 1, number, MPI.INT], 0),
        lambda win: win.Accumulate(one, number),
        lambda win: win.Fetch_and_op(one, result, number, number),
        lambda win: win.Compare_and_swap(one, one, result, number, number),
        lambda win: win.Flush(number),
        lambda win: win.Flush_local(number),
    ]
    for index, use in enumerate(uses):
        native, ours = outcomes(lambda win, use=use: use(win) or win.Flush(0))
        assert ours == native, f"use {index}"
    windows = [cls.Allocate_shared(8) for cls in (MPI.Win, Win)]
    for name in ("Shared_query", "Lock", "Unlock", "Fence"):
        native, ours = (_type_raised(getattr(win, name), number) for win in windows)
        assert ours == native, name
    for win in windows:
        win.Free()
    assert _type_raised(lambda: Free_mem(Alloc_mem(number))) == _type_raised(lambda: MPI.Alloc_mem(number))


def test_a_size_with_a_fraction_is_cut():
    memory = Alloc_mem(np.float64(24.9))
    assert len(memory) == 24
    for other in (None, memory.address):
        assert _type_raised(Free_mem, other) is _type_raised(MPI.Free_mem, other) is TypeError
    Free_mem(memory)
    assert len(memory) == 0


def test_keys_and_names_are_converted_as_by_the_native_window(outcomes):
    keyval = MPI.Win.Create_keyval()

    def use_key(win, key):
        win.Set_attr(key, "value")
        return win.Get_attr(key), win.Delete_attr(key), win.Get_attr(key)

    for key in (float(keyval), np.int64(keyval), str(keyval), None, np.array([keyval] * 2), 1 << 40):
        native, ours = outcomes(lambda win, key=key: use_key(win, key))
        assert ours == native, key
    MPI.Win.Free_keyval(keyval)
    native, ours = outcomes(lambda win: win.Get_attr(MPI.WIN_DISP_UNIT * (1 + 1e-12)))
    assert ours == native
    for name in (b"halo", np.str_("halo"), "a\0b", "\ud800", "x" * 999, "a" + "é" * 999, bytearray(b"a"), None, 5):
        native, ours = outcomes(lambda win, name=name: win.Set_name(name) or win.Get_name())
        assert ours == native, name


def test_every_argument_may_be_given_by_keyword():
    with expose("allocate", np.arange(6)) as w:
        win, rank, ten, results = w.win, w.right, np.array([10]), np.zeros((4, 1), "i8")
        five = np.array([5])
        win.Lock(rank=rank, lock_type=MPI.LOCK_SHARED, assertion=0)
        win.Put(origin=ten, target_rank=rank, target=0)
        win.Accumulate(op=MPI.PROD, target=8, target_rank=rank, origin=ten)
        win.Get(origin=results[0], target_rank=rank, target=16)
        win.Get_accumulate(origin=ten, result=results[1], target_rank=rank, target=24, op=MPI.SUM)
        win.Fetch_and_op(origin=ten, result=results[2], target_rank=rank, target_disp=32, op=MPI.SUM)
        win.Compare_and_swap(origin=ten, compare=five, result=results[3], target_rank=rank, target_disp=40)
        win.Flush_local(rank=rank)
        win.Flush(rank=rank)
        win.Unlock(rank=rank)
        assert_array_equal(results.ravel(), [2, 3, 4, 5])
        assert_array_equal(w.settled(), [10, 10, 2, 13, 14, 10])


@pytest.mark.parametrize("name", ["bytearray", "memoryview", "array", "ctypes array", "DLPack", "Fortran order"])
def test_any_writable_buffer_may_be_exposed(name):
    memory = FORMS[name]()
    win = Win.Create(memory)
    with locked(win, 0):
        win.Put(b"\x55\x66", 0)
    assert win.Get_attr(MPI.WIN_SIZE) == len(_contents(memory))
    assert _contents(memory)[:2] == b"\x55\x66"
    win.Free()
