"""Fixtures for tests that all ranks of one job run together, in the same order. A skip must be unanimous."""

import pytest
from support.windows import FLAVORS, MAIN_FLAVORS, WORLD, host_comm


@pytest.fixture(params=MAIN_FLAVORS)
def flavor(request):
    """One flavor for each way of finding a target's memory."""
    return request.param


@pytest.fixture(params=FLAVORS)
def any_flavor(request):
    """Every flavor, over ordinary and shareable memory."""
    return request.param


@pytest.fixture
def neighbours():
    """The communicator of this host."""
    if min(WORLD.allgather(host_comm().size)) == 1:
        pytest.skip("needs two ranks on each host")
    return host_comm()
