"""Builds a Cython file against the installed package, as a user would."""

import importlib
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import osc_rdma
from support.windows import WORLD

INCLUDES = [f"-I{osc_rdma.get_include()}", f"-I{sysconfig.get_path('include')}"]


def built(source):
    """Collective: the module."""
    folder = WORLD.bcast(tempfile.mkdtemp() if WORLD.rank == 0 else None)
    if WORLD.rank == 0:
        installed = f"-I{Path(osc_rdma.__file__).parents[1]}"  # for an editable install, which is not on `sys.path`
        flags = ["-shared", "-fPIC", "-fopenmp", *INCLUDES, *shlex.split(os.environ.get("CFLAGS", ""))]
        options = {"cwd": folder, "check": True, "env": {**os.environ, "LD_PRELOAD": ""}}
        subprocess.run([sys.executable, "-m", "cython", "-3", installed, shutil.copy(source, folder)], **options)
        subprocess.run(["cc", *flags, f"{source.stem}.c", f"-o{source.stem}.so"], **options)
    WORLD.Barrier()
    sys.path.insert(0, folder)
    module = importlib.import_module(source.stem)
    sys.path.remove(folder)
    WORLD.Barrier()
    if WORLD.rank == 0:
        shutil.rmtree(folder)
    return module
