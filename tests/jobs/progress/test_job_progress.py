"""Operations need no help from their target, and waiting costs others little."""

import pytest
from support.launch import assert_finished, run_program


@pytest.mark.parametrize("transports", ["^mpi", "shm,fifo"])
def test_operations_finish_while_the_target_holds_the_gil(transports):
    assert_finished(run_program("busy_target", 2, OSC_RDMA_TRANSPORTS=transports))


def test_a_target_that_computes_serves_more_origins_than_it_polls_rings():
    assert_finished(run_program("many_origins", 8, OSC_RDMA_TRANSPORTS="shm,fifo"))


def test_a_target_that_stops_waiting_after_a_dense_run_is_still_served():
    assert_finished(run_program("after_dense_waits", 2, OSC_RDMA_TRANSPORTS="shm,fifo"))


def test_a_waiter_that_cannot_get_the_gil_back_leaves_the_serving_to_the_agent():
    assert_finished(run_program("waiter_without_gil", 2))


def test_an_idle_agent_uses_under_one_percent_of_a_core():
    assert_finished(run_program("idle_agent", 2, OSC_RDMA_TRANSPORTS="shm,fifo"))


def test_sixteen_ranks_share_one_lock_and_one_counter():
    assert_finished(run_program("crowd", 16))


@pytest.mark.parametrize("threads", ["alone", "threads"])
def test_any_polling_loop_gives_mpi_progress(threads):
    assert_finished(run_program("polling", 2, threads))


@pytest.mark.parametrize("host", ["roomy", "oversubscribed"])
def test_messages_flow_to_a_rank_that_waits(host):
    assert_finished(run_program("messages_while_waiting", 2, host))


def test_a_background_thread_sleeps_while_it_waits():
    assert_finished(run_program("waiting_thread_sleeps", 2))


@pytest.mark.parametrize("transport", ["fifo", "tcp", "ofi"])
def test_a_rank_that_leaves_a_wait_in_the_mpi_beneath_is_still_served(transport):
    assert_finished(run_program("serving_in_mpi", 2, OSC_RDMA_TRANSPORTS=transport))
