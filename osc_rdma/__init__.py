"""Fast, truly one-sided MPI windows for mpi4py.

Importing this package does not initialise MPI: each name is loaded when it is first used.
"""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, Any

from osc_rdma._system.missing import naming_missing_mpi

try:
    importlib.import_module("osc_rdma._library")  # which lets `import` find the compiled modules
except ModuleNotFoundError:
    raise ImportError(
        f"the osc_rdma in {os.path.dirname(__path__[0])} has not been built for this Python: "
        "leave that folder to use an installed package, or build there with `pip install --editable .`"
    ) from None

if TYPE_CHECKING:
    from osc_rdma import direct
    from osc_rdma._data.array.global_array import GlobalArray
    from osc_rdma._data.dict.global_dict import GlobalDict
    from osc_rdma._data.share.arrays import share_array
    from osc_rdma._data.share.sharing import share, shared_zeros
    from osc_rdma._data.store.store import Store
    from osc_rdma._data.tasks.counter import tasks
    from osc_rdma._data.tasks.pool import TaskPool
    from osc_rdma._diagnosis.intent import intended_race
    from osc_rdma._launcher.install import install
    from osc_rdma._memory.arrays import empty, zeros
    from osc_rdma._transports.plugin.base import Transport
    from osc_rdma._window.win import Win

__version__ = "0.1.0"
__all__ = [
    "GlobalArray",
    "GlobalDict",
    "Store",
    "TaskPool",
    "Transport",
    "Win",
    "direct",
    "empty",
    "get_include",
    "install",
    "intended_race",
    "share",
    "share_array",
    "shared_zeros",
    "tasks",
    "zeros",
]

_HOMES = {
    "GlobalArray": "_data.array.global_array",
    "GlobalDict": "_data.dict.global_dict",
    "Store": "_data.store.store",
    "TaskPool": "_data.tasks.pool",
    "Transport": "_transports.plugin.base",
    "Win": "_window.win",
    "empty": "_memory.arrays",
    "install": "_launcher.install",
    "intended_race": "_diagnosis.intent",
    "share": "_data.share.sharing",
    "share_array": "_data.share.arrays",
    "shared_zeros": "_data.share.sharing",
    "tasks": "_data.tasks.counter",
    "zeros": "_memory.arrays",
}
_WITHOUT_MPI = ("Store", "empty", "install", "zeros")


def get_include() -> str:
    """The folder of `osc_rdma.h`, for the include path of a C or Cython extension."""
    return os.path.join(os.path.dirname(__file__), "include")


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with naming_missing_mpi():
            if name not in _WITHOUT_MPI:  # first, because after `install` this import loads our modules too
                importlib.import_module("mpi4py.MPI")
            module = importlib.import_module(f"{__name__}.{_HOMES.get(name, name)}")
        globals()[name] = getattr(module, name) if name in _HOMES else module
        return globals()[name]


def __dir__() -> list[str]:
    return sorted({*__all__, "__version__"})
