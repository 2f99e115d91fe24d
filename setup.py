"""Build every .pyx file of the package as an extension. None of them links libmpi."""

import os
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

C_SOURCES = {"osc_rdma._datatypes.layout": ["osc_rdma/_datatypes/kernels.c"]}
# Without contraction, results equal NumPy's on processors with and without fused multiply-add.
FLAGS = ["-O3", "-g0", "-fwrapv", "-ffp-contract=off", "-fno-plt", "-fvisibility=hidden"]
FLAGS += ["-Werror=implicit-function-declaration"]  # or else a missing function would fail only at import
MACROS = [("_GNU_SOURCE", "1"), ("CYTHON_CLINE_IN_TRACEBACK", "0")]
MACROS += [(name, "NPY_1_22_API_VERSION") for name in ("NPY_NO_DEPRECATED_API", "NPY_TARGET_VERSION")]
# Before 3.14, a thread that takes the package lock twice lets go of it in between. So there Python keeps its GIL.
MACROS += [("CYTHON_FREETHREADING_COMPATIBLE", str(int(sys.version_info >= (3, 14))))]
DIRECTIVES = {"language_level": 3, "cdivision": True, "binding": False, "auto_pickle": False, "wraparound": False}
JOBS = min(len(os.sched_getaffinity(0)), 16)  # a login node has many processors, but limits a user's memory


def require_toolchain() -> None:
    if sys.platform != "linux":
        sys.exit("osc_rdma runs on Linux only")
    compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC"))[0]
    if not shutil.which(compiler):
        sys.exit(f"osc_rdma needs a C compiler, and {compiler!r} is missing: install gcc (Debian: build-essential)")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        sys.exit("osc_rdma needs Python's C headers: install python3-dev (Debian) or python3-devel (Fedora)")


def extension(source: Path) -> Extension:
    name = ".".join(source.with_suffix("").parts)
    return Extension(
        name,
        [str(source), *C_SOURCES.get(name, [])],
        include_dirs=[".", "osc_rdma/include", numpy.get_include()],
        depends=[str(header) for header in Path("osc_rdma").rglob("*.h")],
        define_macros=MACROS,
        extra_compile_args=FLAGS + shlex.split(os.environ.get("CFLAGS", "")),
    )


if __name__ == "__main__":  # from Python 3.14, the processes of `cythonize` import this file
    require_toolchain()
    setup(
        ext_modules=cythonize(
            [extension(source) for source in sorted(Path("osc_rdma").rglob("*.pyx"))],
            build_dir=f"build/cython.{sysconfig.get_config_var('SOABI')}",  # the C depends on that Python's NumPy
            compiler_directives=DIRECTIVES,
            nthreads=JOBS,
        ),
        options={"build_ext": {"parallel": JOBS}},
    )
