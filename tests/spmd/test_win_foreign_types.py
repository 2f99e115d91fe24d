"""Arrays whose elements have no MPI datatype: bfloat16 is computed with, and the others are only moved."""

import ctypes

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.arrays import settled
from support.operators import half_type
from support.windows import WORLD, expose, fails_with, hinted, locked

from osc_rdma import GlobalArray, Win

_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Tensor:
    """A DLPack array over the bits of `values`, of another type: by default bfloat16."""

    def __init__(self, values, code=4, lanes=1):
        self.values, self.type = values, bytes([code, 8 * values.itemsize // lanes, lanes, 0])
        self.__dlpack_device__ = values.__dlpack_device__

    def __dlpack__(self, stream=None):
        capsule = self.values.__dlpack__()
        ctypes.memmove(_pointer(capsule, b"dltensor") + 20, self.type, 4)
        return capsule


class Interface:
    """Host memory behind the CUDA array interface."""

    def __init__(self, values, typestr):
        self.values = values
        described = {"shape": values.shape, "typestr": typestr, "data": (values.ctypes.data, False)}
        self.__cuda_array_interface__ = described | {"version": 3}


class Overlay(ctypes.Union):
    _fields_ = (("whole", ctypes.c_int16), ("first", ctypes.c_int8))


def bits_of(values):
    """For values that bfloat16 holds exactly."""
    return (np.array(values, "f4").view("u4") >> 16).astype("u2")


def values_of(bits):
    return (bits.astype("u4") << 16).view("f4").astype("f8")


def rounded(exact):
    """To 8 significant bits, ties to even, with the exponents of float32."""
    step = np.ldexp(1.0, np.maximum(np.frexp(exact)[1] - 8, -133))
    return (np.rint(exact / step) * step).astype("f4")


@pytest.mark.parametrize("offered", [1.0, 0.5, -3.0, 1.5, 2.0**-133, 2.0**119, np.inf])
@pytest.mark.parametrize(("op", "meaning"), [(MPI.SUM, np.add), (MPI.PROD, np.multiply)], ids=["SUM", "PROD"])
def test_every_bfloat16_rounds_to_nearest_even(op, meaning, offered):
    held = np.arange(1 << 16, dtype="u2")
    with np.errstate(all="ignore"):
        expected = rounded(meaning(values_of(held), offered))
    win = Win.Create(held)
    with locked(win, 0):
        win.Accumulate(Tensor(bits_of([offered] * held.size)), 0, op=op)
    win.Free()
    assert_array_equal(values_of(held), expected)


@pytest.mark.parametrize(
    "hints",
    [{}, {"osc_rdma_accumulate": "fragments"}, {"osc_rdma_accumulate": "native", "osc_rdma_transports": "mpi"}],
    ids=["default", "fragments", "native"],
)
def test_bfloat16_accumulates_are_atomic_and_ordered(flavor, hints):
    ones, old, ticket = Tensor(bits_of([1] * 5)), Tensor(bits_of([0, 0])), Tensor(bits_of([0]))
    with hinted(**hints) as info, expose(flavor, bits_of([1, 1, 1, 1, 0, 9, 9]), info=info) as w:
        with w.epoch():
            for _ in range(10):
                w.win.Accumulate([ones, 3], 0, w.at(0))
            w.win.Fetch_and_op(Tensor(bits_of([1])), ticket, 0, w.at(0, 4))
            w.win.Accumulate(Tensor(bits_of([-1, -3])), w.right, w.at(w.right, 5), MPI.REPLACE)
            w.win.Get_accumulate(Tensor(bits_of([-2, -2])), old, w.right, (w.at(w.right, 5), 2), MPI.MAX)
        assert sorted(w.comm.allgather(values_of(ticket.values)[0])) == list(range(w.size))
        assert_array_equal(values_of(old.values), [-1, -3])
        ranks = w.size if w.rank == 0 else 0
        assert_array_equal(values_of(w.settled()), [1 + 10 * ranks] * 3 + [1, ranks, -1, -2])
        with w.epoch():
            w.win.Fetch_and_op(ticket, ticket, 0, w.at(0, 4), MPI.NO_OP)
        assert values_of(ticket.values) == w.size


def test_halves_are_right_where_accumulates_are_handed_down():
    with hinted(osc_rdma_accumulate="native", osc_rdma_transports="mpi") as info:
        with expose("allocate", np.full(100, -2, "f2"), info=info) as w:
            with w.epoch():
                w.win.Accumulate([np.full(100, -1.5, "f2"), half_type()], w.right)
            assert_array_equal(w.settled(), -3.5)


def test_bfloat16_is_named_in_errors():
    with expose("allocate", bits_of([1])) as w, w.epoch():
        with fails_with(MPI.ERR_OP, "LAND is not defined on bfloat16"):
            w.win.Accumulate(Tensor(bits_of([1])), w.right, op=MPI.LAND)
        with fails_with(MPI.ERR_TYPE, "bfloat16 meets"):
            w.win.Accumulate(Tensor(bits_of([1])), w.right, (0, 2, MPI.BYTE))


def _of_ml_dtypes(name):
    return lambda bits: bits.view(getattr(pytest.importorskip("ml_dtypes"), name))


UNKNOWN = {
    "DLPack float8": lambda bits: Tensor(bits.view("u1"), code=10),
    "DLPack 8-bit IEEE float": lambda bits: Tensor(bits.view("u1"), code=2),
    "DLPack vector": lambda bits: Tensor(bits, code=0, lanes=2),
    "interface void": lambda bits: Interface(bits, "<V2"),
    "interface complex32": lambda bits: Interface(bits.view("u4"), "<c4"),
    "ctypes union": Overlay.from_buffer,
    "float8_e5m2": _of_ml_dtypes("float8_e5m2"),
    "float8_e4m3fnuz": _of_ml_dtypes("float8_e4m3fnuz"),
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_an_unknown_type_is_moved_but_never_computed_with(name):
    bits, fetched = np.array([0x0102, 0 if "union" in name else 0x0304], "u2"), np.zeros(2, "u2")
    array, result = UNKNOWN[name](bits), UNKNOWN[name](fetched)
    with expose("allocate", np.zeros(6, "u2")) as w:
        with w.epoch():
            for op in (MPI.SUM, MPI.PROD, MPI.MIN, MPI.MAX, MPI.LOR):
                for call, *buffers in [
                    (w.win.Accumulate, array),
                    (w.win.Get_accumulate, bytearray(2), result),
                    (w.win.Fetch_and_op, array, result),
                ]:
                    with fails_with(MPI.ERR_TYPE, "no arithmetic"):
                        call(*buffers, w.right, 0, op)
            w.win.Put(array, w.right)
            w.win.Accumulate(array, w.right, 4, MPI.REPLACE)
            w.win.Accumulate(array, w.right, 8, MPI.BXOR)
            w.win.Flush(w.right)
            w.win.Get(result, w.right)
        assert_array_equal([*w.settled(), *fetched], np.tile(bits, 4))


def test_an_array_that_holds_pointers_is_not_moved():
    if not hasattr(np.dtypes, "StringDType"):
        pytest.skip("this NumPy has no strings of variable length")
    with expose("allocate", np.ones(2)) as w, w.epoch(), pytest.raises(BufferError):
        w.win.Get(np.array(["text"], np.dtypes.StringDType()), w.right)


def test_a_put_counts_bfloat16_in_bytes_as_mpi4py_does():
    with expose("allocate", bits_of([0, 0])) as w:
        with w.epoch():
            w.win.Put([Tensor(bits_of([3, 4])), 2], w.right, (0, 1, MPI.UINT16_T))
        assert_array_equal(values_of(w.settled()), [3, 0])


def test_a_cuda_array_in_foreign_byte_order_is_refused_unless_a_datatype_is_given():
    values = np.ones(1, np.dtype("i4").newbyteorder())
    array = Interface(values, values.dtype.str)
    with expose("allocate", np.zeros(1, values.dtype)) as w:
        with w.epoch():
            for call in (w.win.Put, w.win.Get, w.win.Accumulate):
                with pytest.raises(BufferError, match="byte order"):
                    call(array, w.right)
            w.win.Put([array, MPI.BYTE], w.right)
        assert_array_equal(w.settled(), 1)


def test_numpy_arrays_of_bfloat16_are_windows_operands_and_global_arrays():
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    ones = np.ones(3, bfloat16)
    with expose("create", ones) as w:
        with w.epoch():
            w.win.Accumulate(ones, w.right)
            with fails_with(MPI.ERR_BUFFER):
                w.win.Accumulate([np.ones(1, bfloat16), 2], w.right)
        assert_array_equal(w.settled().astype("f"), 2)
    array = GlobalArray.from_local(ones)
    array.accumulate(slice(None), np.ones(3 * WORLD.size, bfloat16))
    assert_array_equal(settled(array).astype("f"), 1 + WORLD.size)
    array.accumulate(slice(None), np.array([np.nan, 0, 99] * WORLD.size, bfloat16), np.maximum)
    assert_array_equal(settled(array).astype("f"), [np.nan, 1 + WORLD.size, 99])
    array.free()


@pytest.mark.parametrize("name", ["float8_e5m2", "float8_e4m3fnuz", "int4"])
def test_a_global_array_of_an_unknown_type_refuses_arithmetic(name):
    ones = np.ones(2, getattr(pytest.importorskip("ml_dtypes"), name))
    array = GlobalArray.from_local(ones)
    with pytest.raises(TypeError, match="not defined"):
        array.accumulate(slice(2), ones)
    assert array[:2].tobytes() == ones.tobytes()
    array.free()
