"""The parser of requests, fed seeded doubtful ones. OSC_RDMA_TEST_SEED and OSC_RDMA_TEST_MESSAGES vary the run."""

import os

from support.launch import assert_finished, run_program

SEED = os.environ.get("OSC_RDMA_TEST_SEED", "1")
MESSAGES = os.environ.get("OSC_RDMA_TEST_MESSAGES", "8000")


def test_no_request_reaches_outside_what_is_exposed_or_stops_the_job():
    assert_finished(run_program("tcp_malformed", 2, SEED, MESSAGES, OSC_RDMA_TRANSPORTS="tcp"))


def test_a_hash_table_refuses_malformed_calls():
    assert_finished(run_program("tcp_malformed_calls", 2, OSC_RDMA_TRANSPORTS="tcp"))
