"""Stores of real data sets: the memory that they take, and PyTorch jobs on them."""

import sys

from support.launch import LAUNCHER, TESTS, assert_finished, needs_torch, run_program, run_python

ON_A_TERMINAL = (
    sys.executable,
    "-c",
    "import os, pty, sys; sys.exit(os.waitstatus_to_exitcode(pty.spawn(sys.argv[1:])))",
)


def test_a_million_samples_are_never_held_twice():
    assert_finished(run_program("stores", 1, "streams"))


def test_a_workers_memory_does_not_grow_with_what_it_reads():
    assert_finished(run_program("stores", 2, "workers_stay_small"))


@needs_torch
def test_tensors_come_back_and_collate_by_default():
    assert_finished(run_program("stores", 1, "tensors"))


def test_progress_shows_only_on_a_terminal():
    watched, logged = run_program("stores", 2, "loads", around_job=ON_A_TERMINAL), run_program("stores", 2, "loads")
    assert [each.split()[0] for each in watched.reports("loading 10 samples:")][-1] == "100%"
    assert (watched.status, logged.status, logged.reports("loading")) == (0, 0, [])


@needs_torch
def test_the_example_trains_on_two_hosts():
    example = TESTS.parent / "examples" / "pytorch" / "train_on_pictures.py"
    outcome = run_python(2, *LAUNCHER, "--torchrun", example, two_hosts=())
    assert (outcome.status, len(outcome.reports("pictures: 2 ranks"))) == (0, 1)
