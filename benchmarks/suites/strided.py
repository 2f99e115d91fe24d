"""Strided transfers of 256 KiB, in blocks of 8 B to 64 KiB with gaps as long as the blocks."""

from functools import partial

from .. import operations
from ..harness import Bench
from ..results import Case, size_name
from ..windows import FLAVORS, from_origin

PAYLOAD = 256 << 10


def run(bench: Bench) -> None:
    for flavor in FLAVORS:
        for verb in ("Put", "Get", "Accumulate"):
            for block in bench.choose(full=[8 << shift for shift in range(14)], quick=[64, 64 << 10]):
                case = Case(f"{verb.lower()}, {flavor}", size_name(block), block, "bytes in a block", nbytes=PAYLOAD)
                operation = partial(operations.strided, verb=verb, block_bytes=block)
                bench.compare(case, from_origin(bench.comm, flavor, operation, 2 * PAYLOAD))
