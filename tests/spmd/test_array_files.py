"""GlobalArray's files against NumPy's."""

import io
import itertools
import os
import shutil
import tempfile
from collections import UserList
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI
from numpy.lib import format as npy
from numpy.testing import assert_array_equal
from support.windows import WORLD, fails_with

from osc_rdma import GlobalArray
from osc_rdma._data import sources

CUBE = np.arange(5 * 7 * 3).reshape(5, 7, 3)


@pytest.fixture
def path():
    folder = WORLD.bcast(tempfile.mkdtemp() if WORLD.rank == 0 else None)
    yield Path(folder, "a.npy")
    WORLD.Barrier()
    if WORLD.rank == 0:
        shutil.rmtree(folder)


def on_first(step):
    WORLD.Barrier()
    if WORLD.rank == 0:
        step()
    WORLD.Barrier()


def encoded(array, version=None):
    file = io.BytesIO()
    npy.write_array(file, array, version)
    return file.getvalue()


def spread(whole, **options):
    array = GlobalArray(whole.shape, whole.dtype, grid=(0,) * whole.ndim, **options)
    array.local[...] = whole[array.local_slices]
    return array


@pytest.mark.parametrize(
    "whole",
    [CUBE, CUBE.astype(">f4"), CUBE[:0], np.arange(1), CUBE[0].astype("M8[s]"), np.ones(9, [("é", "i1"), ("ж", "U2")])],
    ids=lambda whole: f"{whole.dtype.str}{whole.shape}",
)
def test_numpy_opens_what_is_saved(path, whole):
    with spread(whole, ghosts=1) as a:
        a.save(path)
    assert_array_equal(np.load(path), whole, strict=True)
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize(("order", "dtype"), [("C", "<i8"), ("F", "<i2"), ("C", ">f8"), ("F", ">c8")])
def test_what_numpy_writes_loads(path, order, dtype, version):
    on_first(lambda: path.write_bytes(encoded(CUBE.astype(dtype, order), version) + b"a further array may follow"))
    with GlobalArray.load(path, grid=(1, 0), ghosts=1, periodic=True) as a:
        assert a.grid == (1, WORLD.size, 1)
        assert a.local.dtype is np.dtype(dtype[1:])  # or else NumPy takes slow paths
        assert_array_equal(a[:], CUBE.astype(dtype[1:]), strict=True)


def test_fields_of_any_name_and_byte_order_load(path):
    whole = np.array([(1, 2.5), (3, 4.5)], [("ж\\", ">i4"), ("é", "<f8")])
    on_first(lambda: path.write_bytes(encoded(whole, (3, 0))))
    with GlobalArray.load(str(path)) as a:
        assert (a.dtype.names, a.dtype.isnative, a[:].tolist()) == (whole.dtype.names, True, whole.tolist())


def test_an_array_of_many_slabs_comes_back_on_fewer_ranks_and_in_the_other_order(path, monkeypatch):
    monkeypatch.setattr(sources, "_SLAB_BYTES", 4096)  # less than a row
    whole = np.arange(3 * 601, dtype="f8").reshape(3, -1)
    with spread(whole) as a:
        a.save(path)
    if WORLD.rank == 0:
        with GlobalArray.load(path, MPI.COMM_SELF) as alone:
            assert_array_equal(alone.local, whole)
    on_first(lambda: np.save(path, whole.T))
    with GlobalArray.load(path) as a:
        assert_array_equal(a.local, whole.T[a.local_slices])


def with_header(text):
    return npy.magic(1, 0) + len(text).to_bytes(2, "little") + text + bytes(64)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b"1,2,3\n", "not a .npy file: it begins with b'1,2,3"),
        (encoded(CUBE)[:-1], r"truncated: it has 967 bytes, and the shape \(5, 7, 3\) needs 968"),
        (encoded(CUBE)[:40], "header is truncated"),
        (encoded(CUBE)[:7], "header is truncated"),
        (npy.magic(9, 0) + encoded(CUBE)[8:], "version 9.0"),
        (npy.magic(2, 0) + b"\xff" * 300_000, "header has over"),
        (with_header(b"{'descr': ("), "malformed"),
        (with_header(b"{'descr': 'x', 'fortran_order': False, 'shape': (1,)}"), "malformed"),
        (with_header(b"{'descr': '<f8', 'fortran_order': False, 'shape': (-1,)}"), "negative"),
        (with_header(b"{'descr': '<f8', 'fortran_order': False, 'shape': (%d,)}" % 10**30), "truncated"),
        (encoded(np.array([None])), "pickled Python objects"),
        (encoded(np.array(1.0)), "at least one axis"),
    ],
    ids=lambda each: "" if isinstance(each, bytes) else each,
)
def test_a_bad_file_fails_on_all_ranks_and_names_the_cause(path, content, cause):
    on_first(lambda: path.write_bytes(content))
    with pytest.raises(MPI.Exception, match=f"cannot load {path}: .*{cause}") as raised:
        GlobalArray.load(path)
    assert raised.value.Get_error_class() == MPI.ERR_IO


def test_a_bad_path_fails_on_all_ranks(path):
    with fails_with(MPI.ERR_NO_SUCH_FILE, "a.npy"):
        GlobalArray.load(path)
    with spread(CUBE) as a:
        with fails_with(MPI.ERR_NO_SUCH_FILE, "cannot save"):
            a.save(path / "b.npy")
        with fails_with(MPI.ERR_IO, "not a plain file"):
            a.save(path.parent)
        with pytest.raises(TypeError if WORLD.rank == 0 else MPI.Exception, match="PathLike"):
            a.save(3 if WORLD.rank == 0 else path)
        if WORLD.size > 1:
            with pytest.raises(ValueError, match="the path must be the same"):
                a.save(f"{path}{WORLD.rank}")
    assert os.listdir(path.parent) == []


def test_a_save_keeps_a_link_and_the_old_files_mode(path):
    link = path.with_name("latest")
    on_first(lambda: (path.touch(0o640), link.symlink_to(path.name)))
    with spread(CUBE) as a:
        a.save(link)
    assert (link.is_symlink(), path.stat().st_mode & 0o777) == (True, 0o640)
    assert_array_equal(np.load(path), CUBE)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may give a file away")
def test_a_save_keeps_the_old_files_owner_and_group(path):
    on_first(lambda: (path.touch(0o640), os.chown(path, 1234, 4321)))
    with spread(CUBE) as a:
        a.save(path)
    assert (path.stat().st_uid, path.stat().st_gid, path.stat().st_mode & 0o777) == (1234, 4321, 0o640)


class Chunked:
    """A library's array, which notes the chunks that it is asked for."""

    def __init__(self, values, chunks):
        self.values, self.shape, self.dtype, self.chunks, self.touched = values, values.shape, values.dtype, chunks, []

    def __getitem__(self, slab):
        ranges = (range(s.start // n, -(-s.stop // n)) for s, n in zip(slab, self.chunks, strict=True))
        self.touched += itertools.product(*ranges)
        return self.values[slab]


@pytest.mark.parametrize("grid", [None, (1, 0)])
def test_each_chunk_of_a_source_is_read_once(grid):
    source = Chunked(CUBE.astype(">i2"), (2, 3, 3))
    with GlobalArray.from_array(source, grid=grid, ghosts=(0, 1, 0), periodic=True) as a:
        assert_array_equal(a[:], CUBE.astype("i2"), strict=True)
        assert (a.nbytes, a.comm, a.ghosts, a.periodic) == (2 * CUBE.size, WORLD, (0, 1, 0), (True,) * 3)
    assert sorted(WORLD.allreduce(source.touched)) == list(itertools.product(range(3), range(3), [0]))


@pytest.mark.parametrize("source", [np.asfortranarray(CUBE), CUBE[::-1, ::2], CUBE[:, :0]], ids=["F", "view", "empty"])
def test_a_numpy_array_is_a_source_and_a_target_of_each_rank(source):
    with GlobalArray.from_array(source) as a:
        a.write_to(target := np.zeros_like(source))
    assert_array_equal(target, source)


class Axis(UserList):
    """As netCDF's: one that is empty at first is unlimited."""

    def isunlimited(self):
        return not self


class Growing:
    dtype = CUBE.dtype

    def __init__(self, shape):
        self.shape, self.values = shape, np.zeros_like(CUBE)

    def get_dims(self):
        return [Axis(range(length)) for length in self.shape]

    def __getitem__(self, slab):
        return self.values[slab]

    def __setitem__(self, slab, values):
        self.values[slab] = values


def test_only_an_unlimited_axis_of_a_target_may_be_too_short():
    with spread(CUBE) as a:
        a.write_to(target := Growing((0, 7, 3)))
        with pytest.raises(ValueError, match="the target has the shape"):
            a.write_to(Growing((0, 6, 3)))
    assert_array_equal(target[...], CUBE)


def test_a_source_or_a_target_that_is_bad_on_one_rank_fails_on_all():
    short = Chunked(CUBE[:, :, :2], CUBE.shape)
    short.shape = CUBE.shape
    for source, error, text in [([1], TypeError, "a shape, a dtype"), (CUBE.astype(object), TypeError, "objects")]:
        with pytest.raises(error if WORLD.rank == 0 else MPI.Exception, match=text):
            GlobalArray.from_array(source if WORLD.rank == 0 else CUBE)
    with pytest.raises(ValueError if WORLD.rank == WORLD.size - 1 else MPI.Exception, match="should have the shape"):
        GlobalArray.from_array(short)
    with spread(CUBE) as a:
        with pytest.raises(ValueError if WORLD.rank == 0 else MPI.Exception, match="the target has the shape"):
            a.write_to(CUBE[1:] if WORLD.rank == 0 else None)
        with pytest.raises(ValueError, match="None on all ranks"):
            a.write_to(None)


@pytest.mark.parametrize(("shape", "ghosts"), [((5, 7), (1, 2)), ((1, 3), (2, 0))])
def test_boundary_values_come_back_in_every_halo_that_has_them(path, shape, ghosts):
    whole = np.arange(np.prod(np.add(shape, 2 * np.array(ghosts)))).reshape(shape[0] + 2 * ghosts[0], -1)

    def padded_block(a):
        return whole[tuple(slice(s.start, s.stop + 2 * width) for s, width in zip(a.local_slices, ghosts, strict=True))]

    with GlobalArray(shape, int, grid=(0, 0), ghosts=ghosts) as a:
        a.padded = padded_block(a) if a.local.size else -1
        a.save(path, boundary=True)
    assert_array_equal(np.load(path), whole)
    with GlobalArray.load(path, ghosts=ghosts, boundary=True) as a:
        assert a.shape == shape
        assert_array_equal(a.padded, padded_block(a))
    with pytest.raises(ValueError, match="too small"):
        GlobalArray.load(path, ghosts=9, boundary=True)
