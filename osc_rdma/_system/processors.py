"""The processors that this process was given."""

from __future__ import annotations

import contextlib
import ctypes
import os

from osc_rdma._system import mappings

_BINDINGS = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def allowed() -> set[int]:
    """The calling thread's, unless an OpenMP runtime has bound that thread to one of its places."""
    cpus = os.sched_getaffinity(0)
    if any(os.environ.get(name, "false").lower() != "false" for name in _BINDINGS):
        cpus.update(*map(_of_thread, os.listdir("/proc/self/task")))
        cpus.update(*(_of_places(path) for path in mappings.paths() if os.path.basename(path).startswith("libgomp")))
    return cpus


def _of_thread(thread: str) -> set[int]:
    with contextlib.suppress(ProcessLookupError):
        return os.sched_getaffinity(int(thread))
    return set()


def _of_places(library: str) -> set[int]:
    """GNU's runtime binds the main thread as it loads, before any other thread could show the rest."""
    cpus: set[int] = set()
    with contextlib.suppress(OSError):  # its file has been deleted since
        runtime = ctypes.CDLL(library, os.RTLD_NOLOAD)
        for place in range(runtime.omp_get_num_places()):
            members = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
            runtime.omp_get_place_proc_ids(place, members)
            cpus.update(members)
    return cpus
