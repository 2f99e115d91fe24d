"""Make a store's catalogue, and put each rank's samples into its memory."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
from mpi4py import MPI

from osc_rdma._core.collective import require_communicator
from osc_rdma._owners import memory
from osc_rdma._owners.ownership import Borders
from osc_rdma._owners.ranks import RankOwners
from osc_rdma._owners.relay import Relay
from osc_rdma._store.batches import Catalogue
from osc_rdma._store.forms import Form, Packing, read_shard
from osc_rdma._team.agreement import agree, gather, gather_values
from osc_rdma._team.collectives import together

_Lengths = dict[Hashable, int | None]


def create(samples: Iterable[Any], comm: MPI.Intracomm | None) -> tuple[Catalogue, Relay]:
    """Collective."""
    comm = MPI.COMM_WORLD if comm is None else comm
    require_communicator(comm)
    # Before the ranks are together, since Ctrl-C must be able to stop a generator that reads files for minutes.
    try:
        shard, failure = read_shard(samples), None
    except Exception as error:
        failure = error

    def describe() -> tuple[Form | None, _Lengths]:
        if failure:
            raise failure
        return shard.form, shard.common_lengths()

    with together(comm):
        form, lengths = _common(gather_values(comm, agree(comm, describe)).by_first_rank())
        borders = Borders(np.cumsum([0, *gather(comm, [shard.size])]))
        packing = agree(comm, lambda: Packing(shard, form, [key for key in lengths if lengths[key] is None]))
        domain = memory.allocate(packing.nbytes, comm, is_written=False)
        agree(comm, lambda: packing.write(memoryview(domain.memory.view)))
        return Catalogue(borders, form, lengths), Relay(RankOwners(domain))


def _common(described: dict[int, tuple[Form | None, _Lengths]]) -> tuple[Form, _Lengths]:
    """The form of all ranks' samples, and the lengths that all of them have."""
    owners = [(rank, form, lengths) for rank, (form, lengths) in described.items() if form]
    if not owners:
        return Form(tuple, {}), {}
    first, common, fixed = owners[0]
    for rank, form, lengths in owners:
        if form != common:
            rule = "samples may differ only in the length of their first axes"
            raise ValueError(f"{rule}: rank {first} has {common}, and rank {rank} has {form}")
        fixed = {key: length if length == lengths[key] else None for key, length in fixed.items()}
    return common, fixed
