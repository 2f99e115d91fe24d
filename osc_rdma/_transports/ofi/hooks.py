"""Keep a provider's cache of registrations from doing harm when it hooks the C library's `munmap`.

`choice.py` turns that cache off, but too late if the MPI has used libfabric first.
"""

from __future__ import annotations

import ctypes
import os

from osc_rdma._system import mappings
from osc_rdma._transports.ofi.library import Offer

_JUMP = 16  # bytes at the start of a function that hold a hook's jump


def refuse_to_replace_hook(offer: Offer) -> None:
    """An MPI whose own hook is replaced, as UCX's would be, goes on sending from pages that have been freed."""
    before = _munmap_now()
    if before != _munmap_on_disk() and offer.with_domain(_munmap_now) != before:
        raise OSError("libfabric's cache would replace the MPI's hook in munmap: set FI_MR_CACHE_MAX_COUNT=0")


def keep_providers_loaded() -> None:
    """At exit, libfabric would unload a provider that the hook still jumps to."""
    for path in mappings.paths():
        if path.endswith("-fi.so"):
            ctypes.CDLL(path, os.RTLD_NOLOAD | os.RTLD_NODELETE)


def _munmap_address() -> int:
    return ctypes.cast(ctypes.CDLL("libc.so.6").munmap, ctypes.c_void_p).value or 0


def _munmap_now() -> bytes:
    return ctypes.string_at(_munmap_address(), _JUMP)


def _munmap_on_disk() -> bytes:
    address = _munmap_address()
    start, _, offset, path = next(each for each in mappings.listed() if each.start <= address < each.end)
    try:
        with open(path, "rb") as library:
            return os.pread(library.fileno(), _JUMP, offset + address - start)
    except OSError:  # it has been upgraded since it was loaded
        return b""
