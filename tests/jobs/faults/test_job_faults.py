"""Shortages, denials, forks and early exits end in an exception or do no harm: never in a hang or a wrong byte."""

import sys

import pytest
from support.launch import assert_finished, assert_finished_or_skip, run, run_program


def test_a_large_put_that_the_target_took_no_part_in_lets_go_of_its_source():
    assert_finished_or_skip(run_program("unaided_copy", 2))


@pytest.mark.parametrize("resource", ["descriptors", "memory"])
def test_a_shortage_on_one_rank_fails_creation_on_all_and_leaks_nothing(resource):
    assert_finished(run_program("shortage", 2, resource))


def test_a_rank_without_a_descriptor_to_load_the_checker_fails_creation_on_all():
    assert_finished(run_program("shortage", 2, "descriptors", OSC_RDMA_CHECK="1"))


def test_threads_that_make_their_first_windows_at_once_start_one_agent():
    assert_finished(run_program("first_windows_at_once", 2, MPI4PY_RC_THREAD_LEVEL="multiple"))


def test_a_forked_child_cannot_use_or_disturb_a_window():
    assert_finished(run_program("forked_child", 2))


@pytest.mark.parametrize("moment", ["start", "later"])
def test_fifo_takes_over_from_a_denied_cma(moment):
    assert_finished_or_skip(run_program("cma_denied", 2, moment))


@pytest.mark.parametrize("transports", ["^mpi", "shm,fifo"])
def test_a_program_may_exit_without_freeing_its_windows(transports):
    assert_finished(run_program("never_freed", 2, OSC_RDMA_TRANSPORTS=transports))


def test_a_child_that_may_not_copy_shareable_memory_cannot_write_to_it():
    code = """
import os, resource, osc_rdma
from support.process import MIB, status_bytes
first, shared = (osc_rdma.zeros(1024 * MIB, "u1") for _ in range(2))  # the first takes the child past its limit
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_DATA, (status_bytes("VmData") + 64 * MIB, -1))
if not os.fork():
    shared[0] = 1
    os._exit(0)
os.wait()
print("parent sees:", shared[0])
"""
    assert run([sys.executable, "-c", code]).reports("parent sees:") == ["0"]


def test_no_thread_of_ours_calls_mpi_after_finalize():
    outcome = run_program("early_finalize", 2)
    assert outcome.status == 0
    assert outcome.reports("threads left:") == ["[]", "[]"]
