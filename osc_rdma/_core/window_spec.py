"""What a rank asks of a new domain."""

from __future__ import annotations

from typing import NamedTuple

from osc_rdma._memory.view import View
from osc_rdma._transports.plan import Settings


class WindowSpec(NamedTuple):
    flavor: int  # MPI's
    memory: View  # to expose; or, with no address, just the size to allocate
    unit: int
    alignment: int
    apart: bool  # the parts of shared memory need not be contiguous
    settings: Settings
    digest: int  # of the settings
    drains: bool = False  # every access holds off the release of its region, even where that costs round trips
