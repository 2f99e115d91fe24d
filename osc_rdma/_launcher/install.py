"""Put osc_rdma in the place of `MPI.Win`, `MPI.Alloc_mem` and `MPI.Free_mem`."""

from __future__ import annotations

import importlib.abc
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from osc_rdma._system import defaults
from osc_rdma._system.missing import naming_missing_mpi

_MPI = "mpi4py.MPI"

launcher_options: list[str] = []  # of this process, for those that it spawns


def install() -> None:
    """Make `MPI.Win` give osc_rdma's windows, and `MPI.Alloc_mem` give shareable memory. This doesn't initialise MPI.

    Python processes that the program spawns get the same.
    A module that has already run `from mpi4py.MPI import Win` keeps the native class.
    """
    if _MPI in sys.modules:
        _replace()
    elif not any(isinstance(finder, _OnImport) for finder in sys.meta_path):
        sys.meta_path.insert(0, _OnImport())


def _replace() -> None:
    from osc_rdma._system import roll_call

    roll_call.enrol()  # before the slow imports, since the other ranks wait only so long
    from osc_rdma._launcher import replacement, spawning

    replacement.replace()
    spawning.replace(launcher_options)
    if defaults.profile is not None:
        _begin_profile()


def _begin_profile() -> None:
    from osc_rdma._data.array.ghosts import Update
    from osc_rdma._data.array.global_array import GlobalArray
    from osc_rdma._data.array.reading import Pending
    from osc_rdma._data.dict.global_dict import GlobalDict
    from osc_rdma._data.store.store import Store
    from osc_rdma._diagnosis.profile import profiler
    from osc_rdma._launcher import replacement
    from osc_rdma._window.requests.request import Request
    from osc_rdma._window.win import Win
    from osc_rdma.direct import Context, Exposure, Transfer

    # The subclass comes first, or it would time again what it inherits.
    data = GlobalArray, Pending, Update, Store, GlobalDict
    profiler.begin((replacement.Win, Win, Request, *data, Context, Exposure, Transfer))


class _OnImport(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Waits for the program's own import of mpi4py.MPI, before which it may set `mpi4py.rc`."""

    _loader: importlib.abc.Loader  # the one that it stands in front of
    _searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _MPI or self._searching:
            return None
        self._searching = True
        try:
            with naming_missing_mpi():
                spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec and spec.loader:
            self._loader, spec.loader = spec.loader, self
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        sys.meta_path.remove(self)
        _replace()
