"""The memory that each owner holds."""

from __future__ import annotations

from mpi4py import MPI

from osc_rdma._core.domain import Domain
from osc_rdma._core.window_spec import default_spec
from osc_rdma._diagnosis.domains import create_domain
from osc_rdma._memory import huge_pages
from osc_rdma._team.agreement import agree


def allocate(size: int, comm: MPI.Intracomm, *, is_written: bool = True) -> Domain:
    """Collective: a domain of zeros. Large ones take huge pages at once, so that no first access takes many faults."""
    domain = create_domain(comm, default_spec(MPI.WIN_FLAVOR_ALLOCATE, size), is_written=is_written)
    if domain.peers.large:
        agree(comm, lambda: huge_pages.take(domain.memory.view.address, size))
    return domain
