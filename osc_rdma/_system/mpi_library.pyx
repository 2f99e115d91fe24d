"""The functions of the MPI library that mpi4py has loaded. The package links none."""

import os

from posix.dlfcn cimport RTLD_LAZY, dlopen, dlsym

from mpi4py import MPI

cdef void *library = dlopen(os.fsencode(MPI.__file__), RTLD_LAZY)


cdef void *optional(const char *name) noexcept:
    """Null if this MPI has none."""
    return dlsym(library, name)


cdef void *required(const char *name) except NULL:
    cdef void *function = optional(name)
    if function == NULL:
        raise ImportError(f"the MPI library beneath {MPI.__file__} doesn't export {name.decode()}")
    return function
