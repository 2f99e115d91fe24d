"""The trace of `--profile=FILE`, in the JSON format that Perfetto opens. Each rank is a process of it."""

from __future__ import annotations

import contextlib
import functools
import json
import time
from collections.abc import Iterator

from mpi4py import MPI

from osc_rdma._diagnosis import output
from osc_rdma._diagnosis.profile import timing


def write(path: str, comm: MPI.Intracomm) -> None:
    """Collective. Rank 0 writes, and holds one rank's events at a time."""
    to_wall_time = time.time_ns() - time.monotonic_ns()  # on which hosts agree as well as their clocks do
    start = comm.allreduce(timing.events[0][3] + to_wall_time if timing.events else time.time_ns(), MPI.MIN)
    own = ",\n".join(map(json.dumps, _events(comm.rank, start - to_wall_time)))
    if comm.rank:
        return comm.ssend(own, 0)
    others = (comm.recv(source=rank) for rank in range(1, comm.size))
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: [None for _ in others])  # after a failure too, or those would wait for ever
        file = stack.enter_context(open(path, "w", encoding="ascii"))
        file.write(f'{{"displayTimeUnit": "ns", "traceEvents": [\n{own}')
        for text in others:
            file.write(f",\n{text}")
        file.write("\n]}\n")


def _events(rank: int, start: int) -> Iterator[dict[str, object]]:
    yield {"ph": "M", "name": "process_name", "pid": rank + 1, "args": {"name": f"rank {rank}"}}
    threads: dict[int, int] = {}
    place = functools.cache(output.place)
    for name, site, thread, began, nanoseconds, size in timing.events[:]:
        yield {
            "ph": "X",
            "name": name,
            "pid": rank + 1,  # Perfetto takes 0 for the kernel's idle task
            "tid": threads.setdefault(thread, (rank + 1) * 1000 + len(threads)),
            "ts": (began - start) / 1000,
            "dur": nanoseconds / 1000,
            "args": {"line": place(site.key), "bytes": size},
        }
