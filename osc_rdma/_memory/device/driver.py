"""The CUDA driver and NVRTC, through NVIDIA's `cuda-bindings`, for the calls that are rare. Errors become exceptions.

Neither library is loaded before the program passes a device array.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mpi4py import MPI

from osc_rdma._system.errors import Error

KERNELS = b"osc_copy_layout osc_copy_list osc_accumulate osc_gather osc_scatter".split()  # as in timeline.pxd
_HERE = Path(__file__).parent
_HEADERS = _HERE / "jobs.h", _HERE.parents[1] / "_datatypes" / "elements.h"
# Without contraction, results equal the processor's.
_OPTIONS = b"--std=c++17", b"--fmad=false", b"--device-int128", b"--device-as-default-execution-space"
_OUT_OF_MEMORY = 2


@functools.cache
def exists() -> bool:
    """Without a driver on this host, no pointer can be a device's."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


@functools.cache
def api(name: str = "driver") -> Any:
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError:
        raise Error(MPI.ERR_UNSUPPORTED_OPERATION, "GPU buffers need cuda-bindings: install osc_rdma[cuda]") from None


def name_of(status: int) -> str:
    """A rank may hear of a peer's error without having the bindings."""
    with contextlib.suppress(Error, ValueError):
        return str(api().CUresult(status).name)
    return f"CUDA error {status}"


def error(status: int, what: str) -> Error:
    return Error(MPI.ERR_NO_MEM if status == _OUT_OF_MEMORY else MPI.ERR_OTHER, f"{what} failed: {name_of(status)}")


def call(name: str, *arguments: object) -> Any:
    status, *results = getattr(api(), name)(*arguments)
    if status:
        raise error(status, name)
    return results[0] if len(results) == 1 else results


@contextlib.contextmanager
def within(context: int) -> Iterator[None]:
    call("cuCtxPushCurrent", context)
    try:
        yield
    finally:
        call("cuCtxPopCurrent")


def devices() -> dict[bytes, int]:
    """Those that this process sees, by UUID. Ordinals differ between processes."""
    call("cuInit", 0)
    found = [int(call("cuDeviceGet", ordinal)) for ordinal in range(call("cuDeviceGetCount"))]
    return {bytes(call("cuDeviceGetUuid", device).bytes): device for device in found}


def attribute(name: str, device: int) -> int:
    return int(call("cuDeviceGetAttribute", getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device))


def _nvrtc(name: str, *arguments: object) -> Any:
    try:
        status, *results = getattr(api("nvrtc"), name)(*arguments)
    except RuntimeError as cause:  # the bindings have found no library
        raise Error(
            MPI.ERR_UNSUPPORTED_OPERATION, f"GPU buffers need NVRTC: install osc_rdma[cuda] ({cause})"
        ) from None
    if status:
        raise Error(MPI.ERR_OTHER, f"{name} failed: {status.name}")
    return results[0] if results else None


def _output(kind: str, program: object) -> bytes:
    output = bytes(_nvrtc(f"nvrtcGet{kind}Size", program))
    _nvrtc(f"nvrtcGet{kind}", program, output)
    return output


@functools.cache
def compile_kernels(capability: int) -> bytes:
    """Machine code, since a driver refuses PTX from a newer NVRTC. PTX only for a device that NVRTC doesn't know."""
    known = [each for each in _nvrtc("nvrtcGetSupportedArchs") if each <= capability]
    if not known:
        cause = f"this NVRTC is too new for a GPU of compute capability {capability / 10}: install that of CUDA 12"
        raise Error(MPI.ERR_UNSUPPORTED_OPERATION, cause)
    kind, target = ("CUBIN", f"sm_{capability}") if capability in known else ("PTX", f"compute_{max(known)}")
    headers = [each.read_bytes() for each in _HEADERS], [each.name.encode() for each in _HEADERS]
    program = _nvrtc("nvrtcCreateProgram", (_HERE / "kernels.cu").read_bytes(), b"kernels.cu", len(_HEADERS), *headers)
    options = [*_OPTIONS, f"--gpu-architecture={target}".encode()]
    try:
        _nvrtc("nvrtcCompileProgram", program, len(options), options)
        return _output(kind, program)
    except Error as cause:
        raise Error(MPI.ERR_OTHER, f"{cause}\n{_output('ProgramLog', program)[:-1].decode()}") from None
    finally:
        _nvrtc("nvrtcDestroyProgram", program)


def load_kernels(context: int, device: int) -> list[int]:
    capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR", device) + attribute("COMPUTE_CAPABILITY_MINOR", device)
    with within(context):
        module = call("cuModuleLoadData", compile_kernels(capability))
        # This also ends lazy loading, which could make the first launch wait for other streams.
        return [int(call("cuModuleGetFunction", module, name)) for name in KERNELS]


def allocate_pinned(context: int, size: int) -> int:
    """Host memory that has the same address on every device."""
    with within(context):
        return int(call("cuMemHostAlloc", size, api().CU_MEMHOSTALLOC_PORTABLE | api().CU_MEMHOSTALLOC_DEVICEMAP))


def new_stream(context: int) -> int:
    """One that waits for none of the program's. Its priority also keeps it out of their hardware queues."""
    with within(context):
        _, highest = call("cuCtxGetStreamPriorityRange")
        return int(call("cuStreamCreateWithPriority", api().CUstream_flags.CU_STREAM_NON_BLOCKING, highest))
