"""Each rank denies itself process_vm_readv and process_vm_writev, as a container's policy would.

From the "start", another transport must take over. If it happens "later", after CMA was chosen,
a transfer may also raise, but it must not be lost in silence.
"""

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

for flavor in ("create", "dynamic") if from_start else ("create",):
    values, got = np.arange(1, 200_000), np.zeros(199_999, "i8")
    with expose(flavor, np.zeros_like(values)) as w:
        assert not (from_start and "cma" in w.transports)
        if not from_start:
            deny_cma()
        with w.epoch():  # small transfers have another way
            w.win.Accumulate(values[:1], w.right, w.at(w.right))
        assert w.settled()[0] == 1
        raised = False
        with w.epoch():
            try:
                w.win.Put(values, w.right, w.at(w.right))
                w.win.Flush(w.right)
                w.win.Get(got, w.right, w.at(w.right))
                w.win.Flush(w.right)
            except MPI.Exception:
                if from_start:
                    raise
                raised = True
        if not w.comm.allreduce(raised):
            assert np.array_equal(got, values)
            assert np.array_equal(w.settled(), values)
finish()
