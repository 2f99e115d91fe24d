"""Compiles C against libfabric's real headers."""

import functools
import os
import subprocess
from pathlib import Path

import pytest

HEADERS = Path("/usr/include/rdma")
STAND_IN = Path(__file__).with_name("limited_fabric.c")


def compile_c(source, *options):
    """Return the compiler's complaints if it fails, and otherwise nothing."""
    if not (HEADERS / "fabric.h").exists():
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("libfabric's headers are not installed (Debian: libfabric-dev)")
    result = subprocess.run(["cc", "-x", "c", "-", *options], input=source, capture_output=True, text=True)
    return result.stderr if result.returncode else ""


@functools.cache
def _stand_in(folder):
    library = folder / "liblimited.so"
    linking = ("-shared", "-fPIC", "-Wl,-Bsymbolic", f"-Wl,--version-script={STAND_IN.with_suffix('.map')}")
    complaints = compile_c(STAND_IN.read_text(), "-Wall", "-Werror", *linking, "-o", library, "-ldl", "-pthread")
    assert not complaints, complaints
    return library


def stand_in_settings(tmp_path_factory):
    """What one job needs in its environment to use `support.limited`."""
    return {
        "LIMITED_LIBRARY": str(_stand_in(tmp_path_factory.getbasetemp())),
        "LIMITED_GRANTS": str(tmp_path_factory.mktemp("job") / "grants"),
    }
