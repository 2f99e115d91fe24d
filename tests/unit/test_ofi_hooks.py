"""A provider that would replace the MPI's hook in `munmap` is refused."""

import os
import subprocess
import sys

import pytest

from osc_rdma._transports.ofi import hooks


class Offer:
    """While its domain is open, `munmap` begins with `code`."""

    def __init__(self, code):
        self.code = code

    def with_domain(self, step):
        return self.code


def test_a_munmap_without_a_hook_equals_its_file():
    check = "assert len(hooks._munmap_now()) == 16 and hooks._munmap_now() == hooks._munmap_on_disk()"
    program = f"import mpi4py; mpi4py.rc.initialize = False; from osc_rdma._transports.ofi import hooks; {check}"
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"UCX_MEM_EVENTS": "no"}, check=True, timeout=60)


def test_only_a_hook_in_place_of_another_is_refused(monkeypatch):
    monkeypatch.setattr(hooks, "_munmap_on_disk", lambda: b"plain")
    monkeypatch.setattr(hooks, "_munmap_now", lambda: b"plain")
    hooks.refuse_to_replace_hook(Offer(b"libfabric's"))
    monkeypatch.setattr(hooks, "_munmap_now", lambda: b"the MPI's")
    hooks.refuse_to_replace_hook(Offer(b"the MPI's"))
    with pytest.raises(OSError, match="FI_MR_CACHE_MAX_COUNT=0"):
        hooks.refuse_to_replace_hook(Offer(b"libfabric's"))
