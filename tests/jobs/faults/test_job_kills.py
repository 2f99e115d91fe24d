"""When a rank is killed, every rank that waits for it gets an error that names it, and nothing is left behind."""

import os

import pytest
from support.launch import HIDE_DEATH, run_program

FENCES = ["before_fence", "inside_fence"]
OTHERS = ["holding_lock", "amid_flushes", "before_post", "before_complete"]


def assert_all_survivors_name_it(scenario, transport, **options):
    outcome = run_program("killed_rank", 4, scenario, around_rank=HIDE_DEATH, OSC_RDMA_TIMEOUT="1", **options)
    assert transport in " ".join(outcome.reports("transports:")).split()
    assert sorted(outcome.reports("named by:")) == ["0", "1", "2"]
    assert not outcome.reports("outlived")


@pytest.mark.parametrize("scenario", FENCES + OTHERS)
def test_on_one_host(scenario):
    assert_all_survivors_name_it(scenario, "fifo")


@pytest.mark.parametrize("transport", ["tcp", "ofi"])
@pytest.mark.parametrize("scenario", FENCES)
def test_on_one_host_through_a_network_transport(scenario, transport):
    assert_all_survivors_name_it(scenario, transport, OSC_RDMA_TRANSPORTS=transport)


@pytest.mark.parametrize("transport", ["tcp", "ofi"])
@pytest.mark.parametrize("scenario", FENCES + OTHERS)
def test_across_two_hosts(scenario, transport):
    assert_all_survivors_name_it(scenario, transport, two_hosts=(), OSC_RDMA_TRANSPORTS=f"shm,cma,fifo,{transport}")


def test_no_file_is_left_after_sigkill():
    outcome = run_program("killed_with_windows", 2)
    assert outcome.status != 0
    assert outcome.reports("dying")
    assert [path for path in outcome.reports("in use:") if os.path.lexists(path)] == []
