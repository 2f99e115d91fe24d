"""What a rank asks of a new domain."""

from __future__ import annotations

from typing import NamedTuple

from osc_rdma._memory.view import View
from osc_rdma._transports.plan import Settings

LEAST_ALIGNMENT = 64


class WindowSpec(NamedTuple):
    flavor: int  # MPI's
    memory: View  # to expose; or, with no address, just the size to allocate
    unit: int
    alignment: int
    apart: bool  # the parts of shared memory need not be contiguous
    settings: Settings
    digest: int  # of the settings
    drains: bool = False  # every access holds off the release of its region, even where that costs round trips


def default_spec(flavor: int, size: int, drains: bool = False) -> WindowSpec | Exception:
    """With the settings of the environment. A mistake in those is returned, since the other ranks must hear of it."""
    try:
        settings = Settings.from_environment()
    except Exception as error:
        return error
    return WindowSpec(flavor, View(0, size, None), 1, LEAST_ALIGNMENT, False, settings, settings.digest(), drains)
