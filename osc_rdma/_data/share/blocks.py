"""A block of memory for each host: one nameless file, which all ranks of the host map.

Only the mappings hold it, and descriptors that end with them. So the kernel frees it with the last of those, and
no rank has to be told.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from osc_rdma._core.collective import collective_call
from osc_rdma._data.share import handles
from osc_rdma._memory import capacity, files, huge_pages
from osc_rdma._memory.view import View
from osc_rdma._system.errors import Error
from osc_rdma._team.agreement import agree, gather
from osc_rdma._team.team import Team

_HUGE_PAGE = 2 << 20


class Block(NamedTuple):
    memory: memoryview
    mapping: files.Mapping
    descriptor: int  # open only within `host_block`


@contextlib.contextmanager
def team_of(comm: MPI.Intracomm) -> Iterator[Team]:
    """Collective: a `collective_call`, and its team."""
    with collective_call(comm), contextlib.ExitStack() as stack:
        team = Team.of(comm)
        stack.callback(team.release)
        yield team


@contextlib.contextmanager
def host_block(team: Team, size: int, map_file: Callable[[int, int, int], files.Mapping]) -> Iterator[Block]:
    """Collective: zeros with all of their pages, in a `map_file(fd, size, alignment)`. A shortage raises on all."""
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
            mapping = map_file(fd, max(size, 1), _HUGE_PAGE if size >= _HUGE_PAGE else 1)
            huge_pages.take(mapping.address + part.start, len(part))
            files.reserve(fd, part.start, len(part))
            return Block(memoryview(View(mapping.address, size, mapping)), mapping, fd)

        offers = gather(team.comm, agree(team.comm, offer))
        yield agree(team.comm, take)


def copy_on_write(team: Team, block: Block) -> NDArray[np.uint8]:
    """Collective, once the block is written: from now on a write stays with its rank.

    If a limit on private memory refuses that to one rank, the block is read-only on all. Under strict overcommit, the
    first ranks would otherwise use up what their host may commit.
    """

    def remap() -> None:
        block.mapping.make_private(block.descriptor)
        block.mapping.allow_writes()

    memory = block.memory
    try:
        agree(team.comm, remap)
    except MPI.Exception:
        agree(team.comm, lambda: block.mapping.make_private(block.descriptor))
        memory = memory.toreadonly()
    handles.offer(block.mapping, block.descriptor, len(memory))
    # Given the view itself, NumPy would look through it, and let the program make a read-only block writable.
    return np.frombuffer(memory, np.uint8)


def _own_part(team: Team, size: int) -> range:
    """The bytes whose pages this rank takes. All take some: that is quicker, and spreads them over the NUMA nodes."""
    pages, ranks, turn = -(-size // _HUGE_PAGE), len(team.neighbours), team.neighbours.index(team.rank)
    return range(size)[pages * turn // ranks * _HUGE_PAGE : pages * (turn + 1) // ranks * _HUGE_PAGE]
