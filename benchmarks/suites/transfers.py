"""Latency and bandwidth of one operation and its flush, from 8 B to 64 MiB.

Two sizes to each doubling show a cliff where a transport changes its path.
"""

from .. import operations
from ..harness import Bench
from ..results import Case, size_name
from ..windows import FLAVORS, from_origin

SIZES = sorted([8 << shift for shift in range(24)] + [24 << shift for shift in range(22)])


def run(bench: Bench) -> None:
    for flavor in FLAVORS:
        for operation in (operations.put, operations.get, operations.accumulate):
            for size in bench.choose(full=SIZES, quick=[8, 512, 32 << 10, 2 << 20]):
                case = Case(f"{operation.__name__}, {flavor}", size_name(size), size, "bytes", nbytes=size)
                bench.compare(case, from_origin(bench.comm, flavor, operation, size))
