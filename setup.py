"""Build every .pyx and .c file of the package into one shared library, which links neither libmpi nor libfabric.

Python starts a module by the last part of its name, so no two .pyx files may be called alike.
"""

import gc
import os
import shlex
import shutil
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.modified import newer_group

PACKAGE = Path("osc_rdma")
LIBRARY = "osc_rdma._library"
MODULES = {".".join(source.with_suffix("").parts): str(source) for source in sorted(PACKAGE.rglob("*.pyx"))}
HEADERS = [str(header) for header in PACKAGE.rglob("*.h")]
INCLUDES = [".", "osc_rdma/include", numpy.get_include()]
# Without contraction, results equal NumPy's on processors with and without fused multiply-add.
FLAGS = ["-O3", "-g0", "-fwrapv", "-ffp-contract=off", "-fno-plt", "-fvisibility=hidden"]
FLAGS += ["-Werror=implicit-function-declaration"]  # or else a missing function would fail only at import
FLAGS += shlex.split(os.environ.get("CFLAGS", ""))
MACROS = [("_GNU_SOURCE", "1"), ("CYTHON_CLINE_IN_TRACEBACK", "0")]
MACROS += [(name, "NPY_1_22_API_VERSION") for name in ("NPY_NO_DEPRECATED_API", "NPY_TARGET_VERSION")]
# Before 3.14, a thread that takes the package lock twice lets go of it in between. So there Python keeps its GIL.
MACROS += [("CYTHON_FREETHREADING_COMPATIBLE", str(int(sys.version_info >= (3, 14))))]
DIRECTIVES = {"language_level": 3, "cdivision": True, "binding": False, "auto_pickle": False, "wraparound": False}
JOBS = min(len(os.sched_getaffinity(0)), 16)  # a login node has many processors, but limits a user's memory

gc.set_threshold(1_000_000)  # or else Cython spends a third of its time in collections


def require_toolchain() -> None:
    if sys.platform != "linux":
        sys.exit("osc_rdma runs on Linux only")
    compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC"))[0]
    if not shutil.which(compiler):
        sys.exit(f"osc_rdma needs a C compiler, and {compiler!r} is missing: install gcc (Debian: build-essential)")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        sys.exit("osc_rdma needs Python's C headers: install python3-dev (Debian) or python3-devel (Fedora)")


def translate() -> dict[str, str]:
    """The C file of each module."""
    translated = cythonize(
        [Extension(name, [source]) for name, source in MODULES.items()],
        build_dir=f"build/cython.{sysconfig.get_config_var('SOABI')}",  # the C depends on that Python's NumPy
        compiler_directives=DIRECTIVES,
        nthreads=JOBS,
    )
    return {module.name: module.sources[0] for module in translated}


class BuildLibrary(build_ext):
    """Compiles the modules side by side, and only those that changed. setuptools would do all, one after another."""

    def build_extension(self, library: Extension) -> None:
        sources = translate()
        library.sources = [sources.pop(LIBRARY)]
        with ThreadPoolExecutor(JOBS) as pool:
            kernels_first = [*map(str, PACKAGE.rglob("*.c")), *sources.values()]  # those take longest
            library.extra_objects = list(pool.map(self.compile, kernels_first))
        self.force = True  # the list of modules may have changed
        super().build_extension(library)

    def compile(self, source: str) -> str:
        [compiled] = self.compiler.object_filenames([source], output_dir=self.build_temp)
        if self.force or newer_group([source, *HEADERS], compiled):
            self.compiler.compile([source], self.build_temp, MACROS, INCLUDES, extra_postargs=FLAGS)
        return compiled


if __name__ == "__main__":  # from Python 3.14, the processes of `cythonize` import this file
    require_toolchain()
    names = ("OSC_RDMA_MODULES", f'"{",".join(MODULES)}"')
    library = Extension(LIBRARY, [MODULES[LIBRARY]], define_macros=[*MACROS, names], extra_compile_args=FLAGS)
    library.libraries = ["dl", "pthread"]  # glibc keeps these apart before 2.34
    setup(ext_modules=[library], cmdclass={"build_ext": BuildLibrary})
