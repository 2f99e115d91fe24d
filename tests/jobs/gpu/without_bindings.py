"""Windows on host memory load nothing of CUDA. With a driver but no bindings, a device array says what to install."""

import ctypes
import sys
import types
from pathlib import Path

import numpy as np
from mpi4py import MPI
from support.reporting import finish
from support.windows import expose, fails_with

with expose("create", np.zeros(4)) as w, w.epoch():
    w.win.Put(np.ones(4), w.right)
    assert "cuda.bindings" not in sys.modules
    assert not any(name in Path("/proc/self/maps").read_text() for name in ("cuda/bindings", "libcuda", "libnvrtc"))

    ctypes.CDLL("libcuda.so.1")
    sys.modules["cuda.bindings.driver"] = None
    described = {"shape": (4,), "typestr": "<f8", "data": (1 << 40, False), "version": 3}
    with fails_with(MPI.ERR_UNSUPPORTED_OPERATION, r"install osc_rdma\[cuda\]"):
        w.win.Put(types.SimpleNamespace(__cuda_array_interface__=described), w.right)
finish()
