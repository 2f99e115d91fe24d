"""Find the compiled modules, which are all linked into the shared library of this one.

So a rank opens one file, and not a hundred, on the cluster's file system. Each module still starts only when imported.
"""

import sys
from importlib.machinery import ExtensionFileLoader
from importlib.util import spec_from_file_location

cdef extern from *:
    const char *OSC_RDMA_MODULES  # setup.py defines it

cdef frozenset MODULES = frozenset(OSC_RDMA_MODULES.decode().split(","))


class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name not in MODULES:
            return None
        return spec_from_file_location(name, __file__, loader=ExtensionFileLoader(name, __file__))


sys.meta_path.insert(0, Finder)
