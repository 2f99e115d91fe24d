"""Message rate: the cost of one operation in a stream of 1,000 under one flush.

The inverse of a figure is the rate, in millions of messages a second.
"""

from functools import partial

from .. import operations
from ..harness import Bench
from ..results import Case, size_name
from ..windows import FLAVORS, from_origin

MESSAGES = 1000


def run(bench: Bench) -> None:
    for flavor in FLAVORS:
        for verb in ("Put", "Get", "Accumulate"):
            for size in bench.choose(full=[8, 32, 128, 512, 2048, 8192], quick=[8, 512]):
                case = Case(f"{verb.lower()}, {flavor}", size_name(size), size, "bytes in a message", nbytes=size)
                operation = partial(operations.stream, verb=verb, message_bytes=size)
                bench.compare(case, from_origin(bench.comm, flavor, operation, MESSAGES * size), per=MESSAGES)
