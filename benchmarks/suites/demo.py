"""The headline cases, in a few seconds and one chart."""

from functools import partial

from .. import operations
from ..harness import Bench
from ..results import Case
from ..windows import from_origin
from . import busy, rate


def run(bench: Bench) -> None:
    comm, case = bench.comm, partial(Case, "Time for one operation")
    stream = partial(operations.stream, verb="Put", message_bytes=8)
    strided = partial(operations.strided, verb="Put", block_bytes=8)
    bench.compare(case("put 8 B + flush (Allocate)"), from_origin(comm, "allocate", operations.put))
    bench.compare(case("fetch-and-add + flush (Allocate)"), from_origin(comm, "allocate", operations.fetch_add))
    bench.compare(case("put 8 B + flush (Create)"), from_origin(comm, "create", operations.put))
    bench.compare(
        case("put 8 B in a stream (Create)"), from_origin(comm, "create", stream, 8 * rate.MESSAGES), per=rate.MESSAGES
    )
    bench.compare(case("put 1 MiB (Create)"), from_origin(comm, "create", operations.put, 1 << 20))
    bench.compare(case("accumulate 1 MiB (Create)"), from_origin(comm, "create", operations.accumulate, 1 << 20))
    bench.compare(case("put 4,096 strided doubles (Create)"), from_origin(comm, "create", strided, 2 * 8 * 4096))
    bench.compare(
        case(f"fetch-and-add, target busy for {busy.BUSY_SECONDS:g} s (Create)"),
        busy.busy_target(comm, "create", operations.fetch_add),
        count=busy.OPERATIONS,
        repeats=3,
    )
