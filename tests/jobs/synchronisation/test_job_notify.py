"""Notified access between threads that share a link."""

import pytest
from support.launch import assert_finished, run_program


@pytest.mark.parametrize("transport", ["fifo", "tcp"])
def test_a_refusal_costs_only_its_own_transfer_the_notification(transport):
    assert_finished(run_program("refusals_beside_notifications", 2, OSC_RDMA_TRANSPORTS=transport))
