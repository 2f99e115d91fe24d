"""The memory of `Allocate_shared`: one file that all ranks map, whose pages nobody touches before the program does."""

from __future__ import annotations

import mmap
import os
from typing import TYPE_CHECKING

from mpi4py import MPI

from osc_rdma._core.window_memory import WindowMemory
from osc_rdma._memory import capacity, files
from osc_rdma._memory.segments import SharedBlock
from osc_rdma._memory.view import View
from osc_rdma._system.errors import Error

if TYPE_CHECKING:
    from osc_rdma._core.create import Creation


def allocate(creation: Creation) -> None:
    """Collective: map the file that rank 0 offers, and exchange the records again."""
    reason = "they are on several hosts" if creation.team.spans_hosts else creation.team.why_files_are_closed()
    if reason:
        raise Error(MPI.ERR_RMA_SHARED, f"the ranks cannot share memory: {reason}")
    try:
        _take_part(creation)
    except Exception as error:
        creation.failure = error
    creation.exchange()
    if creation.offered_file:
        os.close(creation.offered_file[0])
        creation.offered_file = None


def _take_part(creation: Creation) -> None:
    peers, team = creation.peers, creation.team
    sizes, alignment, apart = peers.column("size"), max(peers.column("alignment")), all(peers.column("apart"))
    creation.spec = creation.spec._replace(alignment=alignment, apart=apart)
    step = max(alignment, mmap.PAGESIZE) if apart else 1  # parts that lie apart share no page
    offsets, total = [], 0
    for size in sizes:
        offsets.append(total)
        total += size + -size % step
    block = _map(creation, total, alignment)
    # As on MPICH, an empty part that lies apart has no address.
    parts = [block.address + at if size or not apart else 0 for at, size in zip(offsets, sizes, strict=True)]
    creation.memory = WindowMemory(View(parts[team.rank], sizes[team.rank], block), team.size, parts)


def _map(creation: Creation, size: int, alignment: int) -> SharedBlock:
    team, offer = creation.team, creation.peers.of(0)
    if size >= capacity.LARGE:
        # A page counts against the cgroup of whichever rank touches it first.
        capacity.require(size, size if team.is_one_cgroup else 0, sparse=True)
    fd = os.dup(offer.descriptor) if team.rank == 0 else team.addresses[0].open(offer.descriptor, offer.inode)
    try:
        files.resize(fd, max(size, 1))  # every rank does, so that none has to wait for another
        return SharedBlock(fd, max(size, 1), alignment, merges=team.rank == 0)
    finally:
        os.close(fd)
