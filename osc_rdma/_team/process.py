"""What this process has set up for one peer. All teams that hold the peer share it, and it goes with the last."""

from __future__ import annotations

import threading
import weakref
from typing import Any

from osc_rdma._memory.peer_heap import PeerHeap
from osc_rdma._team.address import Address


class Process:
    def __init__(self) -> None:
        self.connections: dict[object, Any] = {}  # by transport; each closes with its last reference
        self.heap: PeerHeap | None = None


_known: weakref.WeakValueDictionary[int, Process] = weakref.WeakValueDictionary()
_lock = threading.RLock()
kept: set[Process] = set()  # those of this job, which later teams will want again


def named(nonce: int, address: Address | None) -> Process:
    """Only a neighbour has an `address`."""
    with _lock:
        process = _known.setdefault(nonce, Process())
        if address and not process.heap:
            process.heap = PeerHeap(address.open, address.heap_descriptor, address.heap_inode)
        return process
