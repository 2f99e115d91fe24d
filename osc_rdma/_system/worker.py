"""A thread for jobs that must not hold up their caller: callbacks, and transfers that nobody waits for.

It is a daemon, since a job may be stuck in the MPI, a plug-in or a callback. Python joins the threads of a
`ThreadPoolExecutor` before mpi4py can abort the job for an uncaught exception.
"""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable

from osc_rdma._system import shutdown
from osc_rdma._system.guard import Guard
from osc_rdma._system.package_lock import locked
from osc_rdma._system.wait import Progress, until


class Worker:
    """Runs jobs one at a time, in order. The thread starts with the first of them."""

    def __init__(self, progress: Progress, name: str) -> None:
        self._progress = progress
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=f"osc_rdma {name}", daemon=True)
        self._lock = Guard(progress)
        self._failure: BaseException | None = None
        self.submitted = self._finished = 0

    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def submit(self, job: Callable[[], object]) -> None:
        with self._lock:
            if self._thread.ident is None:
                shutdown.register(self.stop, at_exit=False)
                self._thread.start()
            self.submitted += 1
            self._jobs.put(job)

    def drain(self) -> None:
        """Wait for the jobs submitted so far, unless one of them is the caller."""
        self._progress.poll()
        submitted = self.submitted
        if self._finished < submitted and not self.is_current():
            until(lambda: self._finished >= submitted, self._progress)

    def report(self) -> None:
        """Raise, once, the first exception of a job."""
        if self._failure is not None and not self.is_current():
            failure, self._failure = self._failure, None
            raise failure

    def stop(self) -> None:
        shutdown.unregister(self.stop)
        if self._thread.is_alive() and not self.is_current():
            self._jobs.put(None)
            self._thread.join()

    @locked
    def _run(self) -> None:
        while job := self._jobs.get():
            try:
                job()
            except BaseException as error:
                self._failure = self._failure or error
            del job  # and with it the buffers that it holds
            self._finished += 1


_MOST_FOR_TARGETS = 16
_for_targets: dict[int, Worker] = {}


def for_target(rank: int) -> Worker:
    """For all windows, where a transport can only be waited on. A busy target holds up few others."""
    index = rank % _MOST_FOR_TARGETS
    return _for_targets.get(index) or _for_targets.setdefault(index, Worker(Progress(), "transfers"))
