"""What a rank sends and holds, against the number of ranks. Counts stay true with more ranks than cores.

Run it by itself, once for each rank count. The steps go from few peers to many. Each gives the traffic of one call, and
what a rank then holds beyond what it had before the first window. A figure is the mean over the ranks, unless it says
"at most". Only messages over TCP are seen, so neither a card's nor those within a host.

Then come the cases of suite `crowd`, with the events of one operation, at its origin and its target together. System
calls are seen only under system_calls.c.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

import numpy as np
from mpi4py import MPI

import osc_rdma

from ..harness import Bench, finish, meet
from ..meter import EVENTS, Meter, counting_copy
from ..results import OURS, Case
from . import crowd

WINDOW_BYTES = 4096
HOLD_SECONDS = 0.001  # of a contended lock, so that a queue forms
ONE = np.ones(1, np.uint8)


class Steps:
    """All methods are collective."""

    def __init__(self, bench: Bench, meter: Meter) -> None:
        self._bench, self._meter = bench, meter
        self._summarise(self._meter.holdings())  # so that the measurement's own memory is not counted
        self._held_at_first = self._meter.holdings()

    def count(self, step: str, call: Callable[[], object], calls: int = 1) -> None:
        before = self._traffic()
        for _ in range(calls):
            call()
        figures = {name: (value - before[name]) / calls for name, value in self._traffic().items()}
        figures |= {name: value - self._held_at_first[name] for name, value in self._meter.holdings().items()}
        for name, value in self._summarise(figures).items():
            self._bench.record(Case(step, name, unit="KiB" if name == "memory" else ""), {OURS: value})

    def count_repeated(self, step: str, call: Callable[[], object]) -> None:
        """Without the first call, which connects."""
        call()
        self.count(step, call, self._bench.choose(full=10, quick=4))

    def _traffic(self) -> dict[str, float]:
        meet(self._bench.comm)
        traffic = self._meter.traffic()
        meet(self._bench.comm)
        return traffic

    def _summarise(self, figures: dict[str, float]) -> dict[str, float]:
        everyone = self._bench.comm.gather(figures) or [figures]
        means = {name: float(np.mean([each[name] for each in everyone])) for name in figures}
        most = {f"{name} at most": max(each[name] for each in everyone) for name in ("descriptors", "connections")}
        return means | most


def fence(win: MPI.Win, targets: Sequence[int]) -> None:
    for rank in targets:
        win.Put(ONE, rank, win.group_rank % WINDOW_BYTES)
    win.Fence()


def swap_with_all(win: MPI.Win) -> None:
    """On ordinary memory this needs each target's agent, and so rings within a host."""
    found = np.zeros((win.group_size, 1), np.uint8)
    for rank, result in enumerate(found):
        win.Compare_and_swap(ONE, ONE, result, rank)
    win.Fence()


def lock(win: MPI.Win, kind: int) -> None:
    win.Lock(0, kind)
    time.sleep(HOLD_SECONDS)
    win.Unlock(0)


def lock_all(win: MPI.Win, assertion: int = 0) -> None:
    win.Lock_all(assertion)
    win.Unlock_all()


def count_crowd(bench: Bench, meter: Meter) -> None:
    comm = bench.comm

    def events() -> dict[str, int]:
        meet(comm)
        seen = meter.events()
        meet(comm)
        return seen

    # Or else a case would connect its rings in whichever turn first prefers them to `cma`.
    win = osc_rdma.Win.Create(np.zeros(WINDOW_BYTES, np.uint8), comm=comm)
    win.Fence()
    swap_with_all(win)
    win.Free()
    for flavor, pattern in product(crowd.FLAVORS, crowd.patterns(comm.size)):
        cases = {name: Case(f"crowd, {flavor}, {pattern.name}", name, unit="") for name in EVENTS}
        if not any(map(bench.wants, cases.values())):
            continue
        turns = max(bench.choose(full=2048, quick=256) // (comm.size * pattern.operations), 2)
        with pattern.trial(comm, flavor)(osc_rdma.Win) as batch:
            batch(turns)  # connects to the same targets, and maps their memory
            before = events()
            batch(turns)
            sums = np.array([count - before[name] for name, count in events().items()])
        finish(comm.Iallreduce(MPI.IN_PLACE, sums))
        for name, count in zip(before, sums.tolist(), strict=True):
            bench.record(cases[name], {OURS: count / (comm.size * turns * pattern.operations)})


def run(bench: Bench) -> None:
    rank, size = bench.comm.rank, bench.comm.size
    windows: list[MPI.Win] = []
    with counting_copy(bench.comm) as comm:
        steps = Steps(bench, meter := Meter(bench.comm))

        def allocate() -> None:
            windows.append(osc_rdma.Win.Allocate(WINDOW_BYTES, comm=comm))

        steps.count("the first window", allocate)
        steps.count_repeated("a further window", allocate)
        steps.count_repeated("Free", lambda: windows.pop().Free())
        (win,) = windows
        steps.count_repeated("Fence", win.Fence)
        steps.count_repeated("Fence, 2 targets", partial(fence, win, [(rank - 1) % size, (rank + 1) % size]))
        steps.count_repeated("shared Lock", partial(lock, win, MPI.LOCK_SHARED))
        steps.count_repeated("exclusive Lock", partial(lock, win, MPI.LOCK_EXCLUSIVE))
        alternately = MPI.LOCK_SHARED if rank % 2 else MPI.LOCK_EXCLUSIVE
        steps.count_repeated("Lock of either kind", partial(lock, win, alternately))
        steps.count_repeated("Lock_all, MODE_NOCHECK", partial(lock_all, win, MPI.MODE_NOCHECK))
        steps.count_repeated("Lock_all", partial(lock_all, win))
        one_writer = partial(lock, win, MPI.LOCK_EXCLUSIVE) if rank == 0 else partial(lock_all, win)
        steps.count_repeated("Lock_all beside an exclusive Lock", one_writer)
        steps.count_repeated("Fence, all targets", partial(fence, win, range(size)))
        win.Free()
        win = osc_rdma.Win.Create(np.zeros(WINDOW_BYTES, np.uint8), comm=comm)
        win.Fence()
        steps.count_repeated("Fence, a swap on all targets of a Create window", partial(swap_with_all, win))
        win.Free()
    if not bench.quick:
        count_crowd(bench, meter)
