"""Timing one case on each window class, in interleaved batches, so that drift in the machine hits both alike.

A *trial* is a context manager that every rank enters with a window class. It sets up, yields a *batch*, and then checks
the data and tears down. `batch(n)` does the operation `n` times. It lasts as long as its slowest rank, and a rank with
nothing to do waits inside MPI, which is the best case for a native window. A batch that must leave part of its work out
of the figure returns the seconds that count.
"""

import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import TypeVar

import numpy as np
from mpi4py import MPI

from .progress import Progress
from .results import Case, Row

Batch = Callable[[int], float | None]
Trial = Callable[[type[MPI.Win]], AbstractContextManager[Batch]]
T = TypeVar("T")

BATCH_SECONDS = 0.004
CASE_SECONDS = 2.0  # a slower case stops repeating once it has three samples
NAP_SECONDS = 0.0005


class Skip(Exception):
    """Raised on every rank by the set-up of a trial that this window class can't run."""


def finish(request: MPI.Request) -> None:
    """Wait asleep, for what is not timed. An MPI would spin on a processor that other ranks need."""
    while not request.Test():
        time.sleep(NAP_SECONDS)


def meet(comm: MPI.Intracomm) -> None:
    finish(comm.Ibarrier())


def total(comm: MPI.Intracomm, value: int) -> int:
    values = np.array([value], np.int64)
    finish(comm.Iallreduce(MPI.IN_PLACE, values))
    return int(values[0])


class Bench:
    """Collects the rows of one suite. `compare` and `record` are collective."""

    def __init__(
        self, comm: MPI.Intracomm, windows: dict[str, type[MPI.Win]], suite: str, *, quick: bool, only: str
    ) -> None:
        self.comm = comm
        self.windows = windows
        self.quick = quick
        self.rows: list[Row] = []
        self.progress = Progress(suite, visible=comm.rank == 0)
        self._only = only

    def choose(self, *, full: T, quick: T) -> T:
        return quick if self.quick else full

    def wants(self, case: Case) -> bool:
        return self._only in case.title

    def compare(self, case: Case, trial: Trial, *, count: int = 0, per: int = 1, repeats: int = 9) -> None:
        """Record the median microseconds of one operation.

        `count` fixes the `n` of each batch, which is otherwise calibrated. Each of its steps holds `per` operations.
        """
        if not self.wants(case):
            return
        self.progress.begin(case)
        row = Row(case)
        with ExitStack() as stack:
            batches = {}
            for name, window_class in self.windows.items():
                try:
                    batches[name] = stack.enter_context(trial(window_class))
                except Skip as reason:
                    row.skipped[name] = str(reason)
            seconds = self._sample(batches, count, self.choose(full=repeats, quick=min(repeats, 3)))
        row.samples = {name: [1e6 * sample / per for sample in samples] for name, samples in seconds.items()}
        row.costs = {name: statistics.median(samples) for name, samples in row.samples.items()}
        self.rows.append(row)

    def record(self, case: Case, costs: dict[str, float]) -> None:
        """Record costs that the suite measured by itself."""
        if self.wants(case):
            self.progress.begin(case)
            self.rows.append(Row(case, costs))

    def _sample(self, batches: dict[str, Batch], count: int, repeats: int) -> dict[str, list[float]]:
        for batch in batches.values():
            self._time(batch, 1)  # first touches, connections and registrations
        counts = {name: count or self._calibrate(batch) for name, batch in batches.items()}
        samples: dict[str, list[float]] = {name: [] for name in batches}
        order, spent = list(batches), 0.0
        for repeat in range(repeats):
            if repeat >= 3 and spent > CASE_SECONDS:
                break
            for name in order:
                seconds = self._time(batches[name], counts[name])
                samples[name].append(seconds / counts[name])
                spent += seconds
            order.reverse()
        return samples

    def _calibrate(self, batch: Batch) -> int:
        """Find a count that fills `BATCH_SECONDS`. A slow batch is tried again, in case it was only descheduled."""
        count = 1
        while any(self._time(batch, count) < BATCH_SECONDS for _ in range(2)):
            count *= 2
        return count

    def _time(self, batch: Batch, count: int) -> float:
        """Return the same figure on every rank, so that all take the same decisions."""
        self.comm.Barrier()
        begin = time.perf_counter()
        reported = batch(count)
        elapsed = time.perf_counter() - begin
        seconds = np.array([elapsed if reported is None else reported])
        self.comm.Allreduce(MPI.IN_PLACE, seconds, MPI.MAX)
        return float(seconds[0])
