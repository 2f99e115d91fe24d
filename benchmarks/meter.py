"""What a process has used, as the kernel, a communicator that counts and system_calls.c see it.

Only batches in rings and failed compare-and-swaps are osc_rdma's own figures.
"""

import contextlib
import ctypes
import os
import re
import socket
import struct
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from mpi4py import MPI

from osc_rdma._system import event_counts

from .harness import finish, meet

_COMMUNICATES = re.compile("barrier|bcast|gather|scatter|reduce|alltoall|scan|send|split|dup|create_group", re.I)
_TCP_INFO = struct.Struct("100xI52xI")  # tcpi_total_retrans and tcpi_data_segs_out

_KINDS_OF_CALL = ("system calls", "idle system calls", "futex wakes", "agent wake-ups by request")  # as in C
EVENTS = ("messages", "ring batches", *_KINDS_OF_CALL, "agent wake-ups", "failed swaps")

_mpi_use: Counter[str] = Counter()


def _counted(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(comm: MPI.Intracomm, *arguments: Any) -> Any:
        _mpi_use["MPI calls"] += 1
        _mpi_use["MPI bytes"] += max(map(_size_of, arguments), default=0)
        return method(comm, *arguments)

    return call


def _size_of(argument: Any) -> int:
    try:
        return memoryview(argument[0] if isinstance(argument, list) else argument).nbytes
    except TypeError:
        return 0


@contextlib.contextmanager
def counting_copy(comm: MPI.Intracomm) -> Iterator[MPI.Intracomm]:
    """A copy of `comm` that counts its sends and collectives, with the largest buffer of each. So do its own copies."""
    names = (name for name in dir(MPI.Intracomm) if name[0].isupper() and _COMMUNICATES.search(name))
    counting = type("Counting", (MPI.Intracomm,), {name: _counted(getattr(MPI.Intracomm, name)) for name in names})
    with patch.object(MPI, "Intracomm", counting):
        copy = counting(comm.Dup())
        yield copy
        copy.Free()


class Meter:
    """Collective. The MPI first meets all its peers, so that the connections and memory for them are not counted."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        for distance in range(comm.size):
            following, preceding = (comm.rank + distance) % comm.size, (comm.rank - distance) % comm.size
            receiving = comm.Irecv(np.zeros(1), preceding)
            finish(comm.Isend(np.zeros(1), following))
            finish(receiving)
        meet(comm)
        self._calls = _counted_calls()
        self._sockets_of_mpi = set(_segments_sent())

    def traffic(self) -> dict[str, float]:
        """So far. A message is a TCP segment with data, be it a batch of requests or of replies."""
        return {name: _mpi_use[name] for name in ("MPI calls", "MPI bytes")} | {"messages": sum(self._connections())}

    def events(self) -> dict[str, int]:
        """So far, those of `EVENTS` that can be seen. A request or the clock wakes the agent."""
        return dict(zip(_KINDS_OF_CALL, self._calls, strict=False)) | {
            "messages": sum(self._connections()),
            "ring batches": event_counts.count_ring_batches(),
            "agent wake-ups": _sleeps_of_agent(),
            "failed swaps": event_counts.count_failed_swaps(),
        }

    def holdings(self) -> dict[str, float]:
        """Memory leaves out the pages of libraries, and counts a shared page once over all ranks."""
        pages = re.findall(r"Pss_(?:Anon|Shmem): *(\d+)", Path("/proc/self/smaps_rollup").read_text())
        return {
            "memory": sum(map(int, pages)),
            "mappings": len(Path("/proc/self/maps").read_text().splitlines()),
            "descriptors": len(os.listdir("/proc/self/fd")),
            "connections": len(self._connections()),
        }

    def _connections(self) -> list[int]:
        return [count for inode, count in _segments_sent().items() if inode not in self._sockets_of_mpi]


def _counted_calls() -> Iterable[int]:
    """Point system_calls.c at osc_rdma's library, and return its live counts: none, unless it is preloaded."""
    process = ctypes.CDLL(None)
    if not hasattr(process, "counted_calls"):
        return ()
    spans = re.findall(r"^(\w+)-(\w+) r-x.*/osc_rdma/_library\.", Path("/proc/self/maps").read_text(), re.M)
    (ctypes.c_size_t * 2).in_dll(process, "counted_code")[:] = int(spans[0][0], 16), int(spans[-1][1], 16)
    return (ctypes.c_int64 * len(_KINDS_OF_CALL)).in_dll(process, "counted_calls")


def _sleeps_of_agent() -> int:
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
            fields = dict(line.split(":\t", 1) for line in (thread / "status").read_text().splitlines())
            if fields["Name"] == "osc_rdma agent":
                return int(fields["voluntary_ctxt_switches"])
    return 0


def _segments_sent() -> dict[int, int]:
    """By the inode of each TCP connection, without those that were sent again."""
    counts = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # it is no such thing, or has been closed
            connection = socket.socket(fileno=descriptor)
            try:
                connection.getpeername()
                again, sent = _TCP_INFO.unpack(
                    connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
                )
                counts[os.fstat(descriptor).st_ino] = sent - again
            finally:
                connection.detach()
    return counts
