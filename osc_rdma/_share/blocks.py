"""A block of memory for each host: one nameless file, which all ranks of the host map.

Only the mappings hold it, so the kernel frees it with the last of them, and no rank has to be told.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

from mpi4py import MPI

from osc_rdma._memory import capacity, files, huge_pages
from osc_rdma._memory.segments import SharedBlock
from osc_rdma._memory.view import View
from osc_rdma._system.errors import Error
from osc_rdma._team.agreement import agree, gather
from osc_rdma._team.team import Team

_HUGE_PAGE = 2 << 20


class Block(NamedTuple):
    memory: memoryview
    descriptor: int  # open only within `host_block`


@contextlib.contextmanager
def host_block(team: Team, size: int) -> Iterator[Block]:
    """Collective: zeros, with all of their pages. A shortage on one host raises on all."""
    if reason := team.why_files_are_closed():
        raise Error(MPI.ERR_RMA_SHARED, f"the ranks of a host cannot share memory: {reason}")
    first, part = team.neighbours[0], _own_part(team, size)
    with contextlib.ExitStack() as descriptors:

        def offer() -> tuple[int, int]:
            if size >= capacity.LARGE:
                capacity.require(size, size if team.is_one_cgroup else len(part))
            if team.rank != first:
                return 0, 0
            file = files.create()
            descriptors.callback(os.close, file[0])
            files.resize(file[0], max(size, 1))
            return file

        def take() -> Block:
            descriptors.callback(os.close, fd := team.addresses[first].open(*offers[2 * first : 2 * first + 2]))
            mapping = SharedBlock(fd, max(size, 1), 1, merges=False)
            huge_pages.take(mapping.address + part.start, len(part))
            files.reserve(fd, part.start, len(part))
            return Block(memoryview(View(mapping.address, size, mapping)), fd)

        offers = gather(team.comm, agree(team.comm, offer))
        yield agree(team.comm, take)


def _own_part(team: Team, size: int) -> range:
    """The bytes whose pages this rank takes. All take some: that is quicker, and spreads them over the NUMA nodes."""
    pages, ranks, turn = -(-size // _HUGE_PAGE), len(team.neighbours), team.neighbours.index(team.rank)
    return range(size)[pages * turn // ranks * _HUGE_PAGE : pages * (turn + 1) // ranks * _HUGE_PAGE]
