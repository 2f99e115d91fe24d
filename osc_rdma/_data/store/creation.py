"""Make a store's catalogue, and put each rank's samples into its memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
from mpi4py import MPI

from osc_rdma._core.collective import collective_call, require_job
from osc_rdma._data import memory
from osc_rdma._data.array.distribution import Distribution
from osc_rdma._data.store.batches import Catalogue
from osc_rdma._data.store.forms import RULE, Form, Lengths, Shard
from osc_rdma._data.workers.relay import Holder
from osc_rdma._team.agreement import agree, gather, gather_values, raise_together


def create(samples: Iterable[Any], comm: MPI.Intracomm | None) -> tuple[Catalogue, Holder]:
    """Collective."""
    comm = MPI.COMM_WORLD if comm is None else comm
    require_job(comm)
    # Before the ranks are together, since Ctrl-C must be able to stop a generator that reads files for minutes.
    try:
        shard, failure = Shard(samples), None
    except Exception as error:
        failure = error
    with collective_call(comm):
        raise_together(comm, failure)
        masked = dict.fromkeys(itertools.chain(*gather_values(comm, shard.masked_keys).by_first_rank().values()))
        form, lengths = _common(gather_values(comm, agree(comm, lambda: shard.describe(masked))).by_first_rank())
        ids = Distribution([np.cumsum([0, *gather(comm, [shard.size])])], (0,), np.dtype(np.int64))
        domain = memory.allocate(agree(comm, lambda: shard.lay_out(form, lengths)), comm, is_written=False)
        agree(comm, lambda: shard.write(memoryview(domain.memory.view)))
        holder = Holder(domain, "store")
        holder.admit_workers()
        return Catalogue(ids, form, lengths), holder


def _common(described: dict[int, tuple[Form | None, Lengths]]) -> tuple[Form, Lengths]:
    """The form of all ranks' samples, and the lengths that all of them have."""
    owners = [(rank, form, lengths) for rank, (form, lengths) in described.items() if form]
    if not owners:
        return Form(tuple, {}), {}
    first, common, fixed = owners[0]
    for rank, form, lengths in owners:
        if form != common:
            raise ValueError(f"{RULE}: rank {first} has {common}, and rank {rank} has {form}")
        fixed = {key: length if length == lengths[key] else None for key, length in fixed.items()}
    return common, fixed
