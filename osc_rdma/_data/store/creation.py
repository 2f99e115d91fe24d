"""Make a store's catalogue, and put each rank's samples into its memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
from mpi4py import MPI

from osc_rdma._core.collective import collective_call, require_equal, require_job
from osc_rdma._core.domain import Domain
from osc_rdma._core.window_spec import default_spec
from osc_rdma._data.array.distribution import Distribution
from osc_rdma._data.share.blocks import team_of
from osc_rdma._data.store import progress
from osc_rdma._data.store.batches import Catalogue
from osc_rdma._data.store.columns import Column
from osc_rdma._data.store.delivery import StorePages
from osc_rdma._data.store.forms import WHOLE, Form, Lengths
from osc_rdma._data.store.layout import Layout
from osc_rdma._data.store.samples import common_field
from osc_rdma._data.store.shards import Shard
from osc_rdma._data.workers.relay import Holder
from osc_rdma._diagnosis.domains import create_domain
from osc_rdma._memory import capacity
from osc_rdma._team.agreement import agree, gather, gather_values, raise_together


class StoreHolder(Holder):
    def __init__(self, domain: Domain) -> None:
        self.pages = StorePages(domain)
        super().__init__(domain, "store", self.pages.close)


def create(collect: Callable[[], Shard], comm: MPI.Intracomm | None) -> tuple[Catalogue, StoreHolder]:
    """Collective."""
    comm = MPI.COMM_WORLD if comm is None else comm
    require_job(comm)
    # Before the ranks are together, since Ctrl-C must be able to stop a generator that reads files for minutes.
    try:
        shard, failure = collect(), None
    except Exception as error:
        failure = error
    with team_of(comm) as team:
        raise_together(comm, failure)
        form, lengths, columns = _in_common(shard, comm)
        layout = agree(comm, lambda: Layout(columns, shard.size, lengths))
        own = sum(column.spooled for column in columns.values())
        counts, spooled = np.reshape(gather(comm, [shard.size, own]), (-1, 2)).T
        on_host = int(spooled[team.neighbours].sum())
        with capacity.replacing(on_host, on_host if team.is_one_cgroup else own):
            domain = create_domain(comm, default_spec(MPI.WIN_FLAVOR_ALLOCATE, layout.size), is_written=False)
        agree(comm, lambda: layout.write(domain.memory.view))
        holder = StoreHolder(domain)
        holder.admit_workers()
        return Catalogue(Distribution([np.cumsum([0, *counts])], (0,), np.dtype(np.int64)), form, lengths), holder


def own_samples(dataset: Any, comm: MPI.Intracomm | None) -> Iterator[Any]:
    """Collective: this rank's share of a map-style data set, still to be loaded."""
    comm = MPI.COMM_WORLD if comm is None else comm

    def length() -> int:
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise TypeError(f"a data set must have a length and ids, and {type(dataset).__name__} has not")
        return len(dataset)

    with collective_call(comm):
        count = agree(comm, length)
        require_equal("the length of the data set", gather_values(comm, count))
    ids = range(count * comm.rank // comm.size, count * (comm.rank + 1) // comm.size)
    is_first = ids.start == 0
    return (dataset[each] for each in (progress.shown(ids, f"loading {count:,} samples") if is_first else ids))


def _in_common(shard: Shard, comm: MPI.Intracomm) -> tuple[Form, Lengths, dict[Hashable, Column]]:
    """Collective: the form of all ranks' samples, the lengths that all of them have, and this rank's columns."""

    def of_owners(value: Any) -> list[Any]:
        return [each[0] for each in gather_values(comm, [value] if shard.size else []).by_first_rank().values() if each]

    if not (outlines := of_owners(shard.outline)):
        return Form(tuple, {}), {}, {}
    outline = outlines[0] if all(each == outlines[0] for each in outlines) else None
    arranged = agree(comm, lambda: shard.arranged(outline))
    form = WHOLE
    if outline:
        fields = of_owners({key: column.field for key, column in arranged.columns.items()})
        common = {key: functools.reduce(common_field, [each[key] for each in fields]) for key in outline.fields}
        form = Form(outline.container, common)
    columns = agree(comm, lambda: arranged.converted(form))
    first, *others = of_owners({key: (column.field, column.length) for key, column in columns.items()})
    lengths = {key: n if all(each[key][1] == n for each in others) else None for key, (_, n) in first.items()}
    hidden = {key: field for key, (field, _) in first.items() if key not in form.fields}
    return Form(form.container, form.fields | hidden), lengths, columns
