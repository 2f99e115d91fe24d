"""Every client makes its domain here, so that long waits are watched, and `--check` and `--profile` observe it."""

from __future__ import annotations

import os

from mpi4py import MPI

from osc_rdma._core.collective import require_communicator
from osc_rdma._core.domain import Domain
from osc_rdma._core.window_spec import WindowSpec
from osc_rdma._diagnosis.hangs import long_waits
from osc_rdma._system import defaults

long_waits.watch()
if os.environ.get("OSC_RDMA_CHECK") == "1":  # now, before the program can take a method of mpi4py that is not wrapped
    from osc_rdma._diagnosis.races import messages

    messages.watch()


def create_domain(
    comm: MPI.Intracomm,
    spec: WindowSpec | Exception,
    *,
    is_written: bool = True,
    synchronises: bool = False,
    hides_offsets: bool = False,
) -> Domain:
    """Collective. The last three are for `--check`: see `observed_domain`."""
    require_communicator(comm)
    if isinstance(spec, Exception) or not (spec.settings.checks_races or defaults.profile is not None):
        return Domain(comm, spec)
    try:
        from osc_rdma._diagnosis.observers import observed_domain
    except Exception as error:  # which the other ranks must hear of
        return Domain(comm, error)
    return observed_domain(comm, spec, is_written, synchronises, hides_offsets)
