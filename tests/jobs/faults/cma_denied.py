"""Each rank denies itself process_vm_readv and process_vm_writev, as a container's policy would.

Another transport must take over, whether that happens from the "start" or "later", after CMA was chosen.
"""

import contextlib
import errno
import sys

import numpy as np
from support import seccomp
from support.reporting import finish


def deny_cma():
    seccomp.refuse(*((errno.EPERM, seccomp.call(name)) for name in ("process_vm_readv", "process_vm_writev")))


from_start = sys.argv[1] == "start"
if from_start:
    deny_cma()

from mpi4py import MPI  # noqa: E402
from support.windows import expose  # noqa: E402

# A window for each size, so that each is the first to meet the refusal, and then meets all others.
SIZES = 1, 4096, 200_000
with contextlib.ExitStack() as stack:
    cases = [(flavor, first) for flavor in ("create", "dynamic") for first in range(len(SIZES))]
    windows = [stack.enter_context(expose(flavor, np.zeros(max(SIZES), "i8"))) for flavor, _ in cases]
    for w in windows:
        assert not (from_start and "cma" in w.transports)
        with w.epoch():
            w.win.Get(np.zeros(4096, "i8"), w.right, w.at(w.right))  # connects
    MPI.COMM_WORLD.Barrier()
    if not from_start:
        deny_cma()
    for w, (_, first) in zip(windows, cases, strict=True):
        for size in SIZES[first:] + SIZES[:first]:
            values, got = np.arange(size) + size, np.zeros(size, "i8")
            with w.epoch():
                w.win.Put(values, w.right, w.at(w.right))
                w.win.Flush(w.right)
                w.win.Accumulate(values, w.right, w.at(w.right))
                w.win.Flush(w.right)
                w.win.Get(got, w.right, w.at(w.right))
            assert np.array_equal(got, 2 * values)
            assert np.array_equal(w.settled()[:size], 2 * values)
finish()
