"""The memory of `Allocate_shared`: one file that all ranks map, whose pages nobody touches before the program does."""

from __future__ import annotations

import mmap
import os

from mpi4py import MPI

from osc_rdma._memory import capacity, files
from osc_rdma._memory.segments import SharedBlock
from osc_rdma._memory.view import View
from osc_rdma._system.errors import Error
from osc_rdma._transports import shm
from osc_rdma._window import hints
from osc_rdma._window.state import State


def allocate(state: State, comm: MPI.Intracomm) -> Exception | None:
    """Collective: map the file that rank 0 offers, and exchange the records again. Return this rank's failure."""
    reason = "they are on several hosts" if state.team.spans_hosts else shm.why_unmappable(state.team)
    if reason:
        raise Error(MPI.ERR_RMA_SHARED, f"the ranks cannot share memory: {reason}")
    failure = None
    try:
        _take_part(state)
    except Exception as error:
        failure = error
    failure = state.exchange(comm, failure)
    if state.offered_file:
        os.close(state.offered_file[0])
        state.offered_file = None
    return failure


def _take_part(state: State) -> None:
    records = state.records
    sizes, alignment, apart = records.column("size"), max(records.column("alignment")), all(records.column("apart"))
    if state.hints.apart != apart or state.hints.alignment != alignment:
        in_effect = {hints.NONCONTIGUOUS: str(apart).lower(), hints.ALIGNMENT: str(alignment)}
        state.hints = state.hints.updated(in_effect)
    step = max(alignment, mmap.PAGESIZE) if apart else 1  # parts that lie apart share no page
    offsets, total = [], 0
    for size in sizes:
        offsets.append(total)
        total += size + -size % step
    block = _map(state, total, alignment)
    # As on MPICH, an empty part that lies apart has no address.
    addresses = [block.address + at if size or not apart else 0 for at, size in zip(offsets, sizes, strict=True)]
    state.parts = addresses
    state.memory = View(addresses[state.team.rank], sizes[state.team.rank], block)


def _map(state: State, size: int, alignment: int) -> SharedBlock:
    team, offer = state.team, state.records.of(0)
    if size >= capacity.LARGE:
        # A page counts against the cgroup of whichever rank touches it first.
        in_one_cgroup = len({address.cgroup for address in team.addresses.values()}) == 1
        capacity.require(size, size if in_one_cgroup else 0, sparse=True)
    fd = os.dup(offer.descriptor) if team.rank == 0 else team.addresses[0].open(offer.descriptor, offer.inode)
    try:
        files.resize(fd, max(size, 1))  # every rank does, so that none has to wait for another
        return SharedBlock(fd, max(size, 1), alignment, merges=team.rank == 0)
    finally:
        os.close(fd)
