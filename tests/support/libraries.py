"""The library and device that `LIBRARY` names: "imitation" (of CuPy), "cupy", "torch:cpu" or "torch:cuda".

Ranks whose `LIBRARY` is "numpy" may be among the others.
"""

import importlib
import os

import numpy as np

import osc_rdma
from support.windows import WORLD

NAME, _, DEVICE = os.environ["LIBRARY"].partition(":")
IS_ON_GPU = NAME != "numpy" and DEVICE != "cpu"
if NAME == "imitation":
    from support import gpu, imitation

    gpu.use_device(WORLD.rank)
    imitation.allocator = os.environ.get("ALLOCATOR", "default")
    imitation.install()
xp = importlib.import_module("cupy" if NAME == "imitation" else NAME)


def given(values):
    """An array of the library."""
    values = np.array(values)
    if NAME != "torch":
        return xp.asarray(values)
    if values.dtype.name == "bfloat16":
        return xp.from_numpy(values.view("i2")).view(xp.bfloat16).to(DEVICE)
    return xp.from_numpy(values).to(DEVICE)


def seen(array):
    """NumPy's copy of what must be an array of the library."""
    if NAME == "numpy":
        return np.array(array)
    assert isinstance(array, type(LIKE))
    if NAME != "torch":
        return array.get()
    assert array.device == LIKE.device
    if array.dtype == xp.bfloat16:
        return array.cpu().view(xp.int16).numpy().view("bfloat16").copy()
    return array.cpu().numpy().copy()


LIKE = given([0.0])


class Disguised:
    """A `GlobalArray` of the library, for tests of NumPy's. Two in three of their arrays become the library's."""

    def __init__(self, *arguments):
        self._array, self._turn = osc_rdma.GlobalArray(*arguments, like=LIKE), 0

    def _passed(self, thing):
        if isinstance(thing, tuple):
            return tuple(map(self._passed, thing))
        return given(thing) if isinstance(thing, np.ndarray) and self._turn % 3 else thing

    def _call(self, name, *arguments):
        self._turn += 1
        return self._returned(getattr(self._array, name)(*self._passed(arguments)))

    def _returned(self, result):
        if hasattr(result, "wait"):
            return _Later(result, self._returned)
        return None if result is None else seen(result)[()]

    def __getattr__(self, name):
        if name in ("local", "padded"):
            return _View(self._array, name)
        found = getattr(self._array, name)
        return (lambda *arguments: self._call(name, *arguments)) if callable(found) else found

    def __getitem__(self, index):
        return self._call("__getitem__", index)

    def __setitem__(self, index, values):
        self._call("__setitem__", index, values)

    def __enter__(self):
        return self

    def __exit__(self, *details):
        self._array.__exit__(*details)


class _Later:
    def __init__(self, pending, returned):
        self.test, self.wait = pending.test, lambda: returned(pending.wait())


class _View:
    def __init__(self, array, name):
        self._array, self._name = array, name

    def __setitem__(self, index, values):
        assert index is ...
        setattr(self._array, self._name, values)

    def __array__(self, dtype=None, copy=None):
        return seen(getattr(self._array, self._name))

    def copy(self):
        return np.asarray(self)
