"""Calls the MPI library as C code does."""

import ctypes

from mpi4py import MPI

LIBRARY = ctypes.CDLL(MPI.__file__)  # its symbols include those of the library that it is linked to
Handle = ctypes.c_int if MPI._sizeof(MPI.Win) == ctypes.sizeof(ctypes.c_int) else ctypes.c_void_p


def shared_query(handle, rank):
    """The error code, and the address and size that were found."""
    size, unit, address = ctypes.c_ssize_t(), ctypes.c_int(), ctypes.c_void_p()
    code = LIBRARY.MPI_Win_shared_query(Handle(handle), rank, *map(ctypes.byref, (size, unit, address)))
    return code, address.value, size.value


def put(handle, data, rank, displacement):
    side = len(data), Handle(MPI.BYTE.handle)
    return LIBRARY.MPI_Put(data, *side, rank, ctypes.c_ssize_t(displacement), *side, Handle(handle))
