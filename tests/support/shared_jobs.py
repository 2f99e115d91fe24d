"""Jobs that outlast a test, so that later ones with the same ranks and settings need start none.

Each test still runs only its own scenario, within the time limit, and gets only the output of that. A scenario that
fails takes its job with it, and the next one starts another. Not for scenarios that kill or abort, that leave
anything changed in their process, or that need a fresh one: a first connection, a first import, a peak of memory.
"""

import json
import os
import select
import subprocess
import sys
import time

from support.launch import TIME_LIMIT, UNDER_MPI4PY, Outcome, program, start, stopped_if_overdue, wait_for
from support.reporting import READY


class _Job:
    """Its ranks run `support.resident`."""

    def __init__(self, folder, ranks, runner, settings):
        self.commands, self._orders = [], []
        for rank in range(ranks):
            os.mkfifo(folder / str(rank))
            self._orders.append(open(folder / str(rank), "r+b", buffering=0))  # "w" would wait for the reader
        python = [sys.executable, *runner, "-m", "support.resident", folder]
        self.process = start(["mpiexec", "-n", ranks, *python], **settings)

    def run(self, command):
        """The status is 0 if all ranks are ready for more, and otherwise that with which the job has ended."""
        self.commands.append(command)
        for orders in self._orders:
            orders.write(json.dumps(command).encode() + b"\n")
        output, deadline = bytearray(), time.monotonic() + TIME_LIMIT
        try:
            with stopped_if_overdue(self.process):
                while output.count(READY.encode()) < len(self._orders) and (more := self._read(deadline)):
                    output += more
        finally:
            text = output.decode(errors="replace")
            print(f"this job has run: {self.commands}\n{text}")  # shown if the test fails
        if text.count(READY) == len(self._orders):
            return Outcome(0, text)
        return Outcome(self.end().status, text)

    def _read(self, deadline):
        if not select.select([self.process.stdout], [], [], max(deadline - time.monotonic(), 0))[0]:
            raise subprocess.TimeoutExpired(self.process.args, TIME_LIMIT)
        return os.read(self.process.stdout.fileno(), 1 << 16)

    def end(self):
        for orders in self._orders:
            orders.close()
        return wait_for(self.process)


class SharedJobs:
    def __init__(self, tmp_path_factory):
        self._tmp_path_factory, self._jobs = tmp_path_factory, {}

    def run_file(self, path, ranks, *arguments, runner=UNDER_MPI4PY, **settings):
        key = ranks, runner, frozenset(({"OSC_RDMA_TRANSPORTS": ""} | settings).items())  # empty is as unset
        job = self._jobs.pop(key, None) or _Job(self._tmp_path_factory.mktemp("orders"), ranks, runner, settings)
        outcome = job.run([str(word) for word in (path, *arguments)])
        if job.process.returncode is None:
            self._jobs[key] = job
        return outcome

    def run_program(self, name, ranks, *arguments, **options):
        return self.run_file(program(name), ranks, *arguments, **options)

    def end(self):
        """Each job must exit as cleanly as each of its programs would have had to alone."""
        ends = [(job.commands, job.end()) for job in self._jobs.values()]
        for commands, outcome in ends:
            assert (outcome.status, outcome.reports("osc_rdma:")) == (0, []), f"at the exit after {commands}"
