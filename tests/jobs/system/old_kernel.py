"""Each rank denies itself the calls, advice and options that are newer than Linux 4.18, and then uses windows.

It also does without the functions that a Python built against glibc 2.17 lacks.
"""

import ctypes
import errno
import mmap
import os
import socket
import time

import numpy as np
from support.process import thread_names
from support.reporting import finish
from support.seccomp import CALLS, EQUALS, EXCEEDS, FIRST, NUMBER, SECOND, THIRD, call, refuse

# The last of each that 4.18 has:
MADV_KEEPONFORK, PR_SET_SPECULATION_CTRL, MFD_HUGETLB, SO_ZEROCOPY, TCP_INQ = 19, 53, 4, 60, 36
MADV_POPULATE_WRITE, PIDFD_OPEN = 23, 434
LARGE = 1 << 20  # words, enough for huge pages

refuse(
    (errno.ENOSYS, (NUMBER, EXCEEDS, CALLS["rseq"])),
    (errno.EINVAL, call("madvise"), (THIRD, EXCEEDS, MADV_KEEPONFORK)),
    (errno.EINVAL, call("prctl"), (FIRST, EXCEEDS, PR_SET_SPECULATION_CTRL)),
    (errno.EINVAL, call("memfd_create"), (SECOND, EXCEEDS, 2 * MFD_HUGETLB - 1)),
    *(
        (errno.ENOPROTOOPT, call(name), (SECOND, EQUALS, level), (THIRD, EXCEEDS, last))
        for name in ("setsockopt", "getsockopt")
        for level, last in ((socket.SOL_SOCKET, SO_ZEROCOPY), (socket.IPPROTO_TCP, TCP_INQ))
    ),
)
for name in ("memfd_create", "pidfd_open", "getrandom", "copy_file_range"):
    vars(os).pop(name, None)

libc, page = ctypes.CDLL(None, use_errno=True), np.frombuffer(mmap.mmap(-1, mmap.PAGESIZE), "u1")
assert (libc.syscall(PIDFD_OPEN, os.getpid(), 0), ctypes.get_errno()) == (-1, errno.ENOSYS)
advised = libc.madvise(ctypes.c_void_p(page.ctypes.data), ctypes.c_size_t(page.size), MADV_POPULATE_WRITE)
assert (advised, ctypes.get_errno()) == (-1, errno.EINVAL)

from support.windows import EPOCHS, FLAVORS, WORLD, expose  # noqa: E402

import osc_rdma  # noqa: E402

values = np.arange(LARGE)
assert np.array_equal(osc_rdma.share(values if WORLD.rank == 0 else None, comm=WORLD), values)

for flavor in FLAVORS:
    with expose(flavor, np.zeros_like(values)) as w:
        for turn, epoch in enumerate(EPOCHS, start=1):
            with w.epoch(epoch):
                w.win.Accumulate(values[:8], w.right, w.at(w.right))
                w.win.Put(values[8:], w.right, w.at(w.right, 8))
            assert np.array_equal(w.settled(), np.concatenate([turn * values[:8], values[8:]]))
        got = np.zeros_like(values)
        with w.epoch():
            w.win.Rget(got, w.right, w.at(w.right)).Wait()
        assert np.array_equal(got[8:], values[8:])
        while (
            "osc_rdma pages" in thread_names().values()
        ):  # it must give up, although this window's pages are all in use
            time.sleep(0.01)
finish()
