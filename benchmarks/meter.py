"""What a process has used, as seen from outside osc_rdma: by the kernel, and by a communicator that counts."""

import contextlib
import os
import re
import socket
import struct
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from mpi4py import MPI

_COMMUNICATES = re.compile("barrier|bcast|gather|scatter|reduce|alltoall|scan|send|split|dup|create_group", re.I)
_TCP_INFO = struct.Struct("100xI52xI")  # tcpi_total_retrans and tcpi_data_segs_out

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
            comm.Sendrecv_replace(np.zeros(1), following, source=preceding)
        comm.Barrier()
        self._sockets_of_mpi = set(_segments_sent())

    def traffic(self) -> dict[str, float]:
        """So far. A message is a TCP segment with data, be it a batch of requests or of replies."""
        return {name: _mpi_use[name] for name in ("MPI calls", "MPI bytes")} | {"messages": sum(self._connections())}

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
