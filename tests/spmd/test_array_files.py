"""GlobalArray's files against NumPy's."""

import io
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI
from numpy.lib import format as npy
from numpy.testing import assert_array_equal
from support.arrays import is_slow
from support.windows import WORLD, fails_with

from osc_rdma import GlobalArray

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


def test_a_large_array_comes_back_on_fewer_ranks_and_in_the_other_order(path):
    whole = np.arange(3 * (1000 if is_slow() else 1_200_001), dtype="f8").reshape(3, -1)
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
