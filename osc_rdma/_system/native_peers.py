"""Processes that are known to make native windows only. Making one of ours with them would hang."""

from __future__ import annotations

import threading
from collections import deque

from mpi4py import MPI

from osc_rdma._system.errors import Error

_MOST_GROUPS = 32  # MPI doesn't say when a process has left for good, so only the newest are remembered

_known: deque[tuple[MPI.Group, str]] = deque()
_lock = threading.RLock()


def remember(group: MPI.Group, reason: str) -> None:
    """Take over `group`. `reason` continues the sentence "rank 3 ..."."""
    with _lock:
        _known.append((group, reason))
        if len(_known) > _MOST_GROUPS:
            _known.popleft()[0].Free()


def forget(newcomers: MPI.Group) -> None:
    """An MPI may give new processes the identities of some that have disconnected."""
    with _lock:
        for entry in list(_known):
            if _ranks_in(newcomers, entry[0]):
                _known.remove(entry)
                entry[0].Free()


def refuse_native_peers(comm: MPI.Intracomm) -> None:
    """Raise if the communicator holds such a process. This does not communicate."""
    if not _known:
        return
    whole = comm.Get_group()
    try:
        with _lock:
            for group, reason in list(_known):
                if ranks := _ranks_in(whole, group):
                    remedy = "make this window with the Info key osc_rdma_native=true"
                    raise Error(MPI.ERR_COMM, f"rank {min(ranks)} {reason}, so its windows are native: {remedy}")
    finally:
        whole.Free()


def _ranks_in(whole: MPI.Group, part: MPI.Group) -> list[int]:
    return [rank for rank in part.Translate_ranks(None, whole) if rank != MPI.UNDEFINED]
