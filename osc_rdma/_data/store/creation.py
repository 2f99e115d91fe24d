"""Make a store's catalogue, and put each rank's samples into its memory."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
from mpi4py import MPI

from osc_rdma._core.collective import collective_call, require_job
from osc_rdma._data import memory
from osc_rdma._data.ownership import Borders
from osc_rdma._data.store.batches import Catalogue
from osc_rdma._data.store.forms import Form, Packing, read_shard
from osc_rdma._data.workers.relay import Holder
from osc_rdma._team.agreement import agree, gather, gather_values

_Lengths = dict[Hashable, int | None]


def create(samples: Iterable[Any], comm: MPI.Intracomm | None) -> tuple[Catalogue, Holder]:
    """Collective."""
    comm = MPI.COMM_WORLD if comm is None else comm
    require_job(comm)
    # Before the ranks are together, since Ctrl-C must be able to stop a generator that reads files for minutes.
    try:
        shard, failure = read_shard(samples), None
    except Exception as error:
        failure = error

    def masked_keys() -> list[Hashable]:
        if failure:
            raise failure
        return shard.masked_keys()

    with collective_call(comm):
        masked = dict.fromkeys(itertools.chain(*gather_values(comm, agree(comm, masked_keys)).by_first_rank().values()))
        shard = agree(comm, lambda: shard.with_masks([key for key in masked if key in shard.columns]))
        form, lengths = _common(gather_values(comm, (shard.form, shard.common_lengths())).by_first_rank())
        borders = Borders(np.cumsum([0, *gather(comm, [shard.size])]))
        packing = agree(comm, lambda: Packing(shard, form, [key for key in lengths if lengths[key] is None]))
        domain = memory.allocate(packing.nbytes, comm, is_written=False)
        agree(comm, lambda: packing.write(memoryview(domain.memory.view)))
        holder = Holder(domain, "store")
        holder.admit_workers()
        return Catalogue(borders, form, lengths), holder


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
