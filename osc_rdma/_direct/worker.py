"""The thread that runs callbacks, and that completes transfers which nobody waits for."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable

from osc_rdma._system.guard import Guard
from osc_rdma._system.shutdown import before_finalize
from osc_rdma._system.wait import Watch, until

_running: set[Worker] = set()


class Worker:
    """Runs jobs one at a time, in order. The thread starts with the first of them."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="osc_rdma callbacks", daemon=True)
        self._lock = Guard(watch)
        self._failure: BaseException | None = None
        self.submitted = self._finished = 0

    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def submit(self, job: Callable[[], object]) -> None:
        with self._lock:
            if self._thread.ident is None:
                before_finalize(_stop_all)
                _running.add(self)
                self._thread.start()
            self.submitted += 1
            self._jobs.put(job)

    def drain(self) -> None:
        """Wait for the jobs submitted so far, unless one of them is the caller."""
        self._watch.poll()
        submitted = self.submitted
        if self._finished < submitted and not self.is_current():
            until(lambda: self._finished >= submitted, self._watch)

    def report(self) -> None:
        """Raise, once, the first exception of a job."""
        if self._failure is not None and not self.is_current():
            failure, self._failure = self._failure, None
            raise failure

    def stop(self) -> None:
        _running.discard(self)
        if self._thread.is_alive() and not self.is_current():
            self._jobs.put(None)
            self._thread.join()

    def _run(self) -> None:
        while job := self._jobs.get():
            try:
                job()
            except BaseException as error:
                self._failure = self._failure or error
            del job  # and with it the buffers that it holds
            self._finished += 1


def _stop_all() -> None:
    """For contexts that are never closed."""
    for worker in list(_running):
        worker.stop()
