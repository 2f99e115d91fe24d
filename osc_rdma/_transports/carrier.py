"""What the protocols need from a transport that has primitives alone. It then carries all of a window's atomics."""

from __future__ import annotations

from typing import Protocol

from osc_rdma._datatypes.runs import Runs
from osc_rdma._memory.registration import Registrations

CONTROL, DATA, COUNTERS = 1, 2, 3  # what a window exposes at a fixed place


class Mover(Protocol):
    """`put` and `get` take any alignment. With `runs`, the target's bytes lie at those offsets from `address`."""

    name: str

    def put(self, rank: int, source: memoryview, address: int, key: int, runs: Runs | None) -> None: ...
    def get(self, rank: int, result: memoryview, address: int, key: int, runs: Runs | None) -> None: ...
    def flush(self, rank: int, local: bool) -> None: ...


class Carrier(Mover, Protocol):
    registrations: Registrations

    def expose(self, role: int, address: int, size: int) -> int:
        """Collective: open memory to peers until `close`, or until the role is exposed again. Return its key."""

    def open_regions(self) -> None:
        """Collective: prepare for registrations that come and go."""

    def fetch_add(self, rank: int, address: int, key: int, value: int) -> int: ...
    def compare_swap(self, rank: int, address: int, key: int, expected: int, value: int) -> int: ...
    def close(self) -> None: ...
