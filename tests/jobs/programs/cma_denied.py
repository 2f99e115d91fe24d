"""Each rank denies itself process_vm_readv and process_vm_writev, as a container's policy would.

From the "start", another transport must take over. If it happens "later", after CMA was chosen,
a transfer may also raise, but it must not be lost in silence.
"""

import ctypes
import errno
import platform
import struct
import sys

import numpy as np
from support.reporting import finish, report

CALL_NUMBERS = {"x86_64": (310, 311), "aarch64": (270, 271)}
LOAD_WORD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
RETURN_ERRNO, RETURN_ALLOW = 0x0005_0000, 0x7FFF_0000
PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, SECCOMP_MODE_FILTER = 22, 38, 2


def deny_cma():
    instructions = [(LOAD_WORD, 0, 0, 0)]
    for number in CALL_NUMBERS[platform.machine()]:
        instructions += [(JUMP_IF_EQUAL, 0, 1, number), (RETURN, 0, 0, RETURN_ERRNO | errno.EPERM)]
    instructions.append((RETURN, 0, 0, RETURN_ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in instructions))
    program = ctypes.create_string_buffer(struct.pack("HP", len(instructions), ctypes.addressof(code)))
    prctl = ctypes.CDLL(None).prctl
    prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]
    if prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) or prctl(
        PR_SET_SECCOMP, SECCOMP_MODE_FILTER, ctypes.addressof(program), 0, 0
    ):
        report("unavailable:", "seccomp filters are not allowed here")
        sys.exit()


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
