"""`--check` reports each race of a program once, with its lines, and says nothing of a correct one."""

import re
import sys

import pytest
from support.launch import CHECKING, TESTS, assert_finished, run, run_program, run_python
from support.reporting import FINISHED
from support.reports import lines_named, marked_lines, reports_in

EXAMPLES = TESTS.parent / "examples"
RACES = marked_lines("races")
MARKED = set().union(*RACES.values())


def assert_one_report_each(outcome, names):
    reports = reports_in(outcome.output, "race")
    texts = dict(line.split(" ", 1) for line in outcome.reports("expects:"))
    for name in names:
        own = [report for report in reports if lines_named(report, "races") & RACES[name]]
        found = [(texts[name] in report, lines_named(report, "races") & MARKED) for report in own]
        assert found == [(True, RACES[name])], name
    assert len(reports) == len(names)


@pytest.mark.parametrize(("transports", "late"), [("", 0), ("", 1), ("", 2), ("tcp", 0)])
@pytest.mark.alone
def test_each_racy_program_gets_its_one_report(transports, late):
    outcome = run_program("races", 3, "racy", "--late", late, 0.01, runner=CHECKING, OSC_RDMA_TRANSPORTS=transports)
    assert_one_report_each(outcome, RACES)
    assert len(RACES) >= 60
    assert outcome.status == 1
    assert FINISHED in outcome.output


@pytest.mark.parametrize("transports", ["", "tcp", "strict"], ids="through-{}".format)
def test_no_correct_twin_gets_a_report(transports):
    outcome = run_program("races", 3, "correct", runner=CHECKING, OSC_RDMA_TRANSPORTS=transports)
    assert_finished(outcome)
    assert not outcome.reports("osc_rdma:")


@pytest.mark.alone
def test_a_race_between_hosts_is_found_by_the_variable_alone():
    names = ["puts_under_shared_locks", "store_under_a_get", "scattered_writes_to_an_array"]
    code = f"import osc_rdma; osc_rdma.install(); import races; [races.run(name, True) for name in {names}]"
    outcome = run_python(4, "-c", code, two_hosts=(), OSC_RDMA_CHECK="1")
    assert_one_report_each(outcome, names)
    assert outcome.status


def test_the_closing_line_counts_the_accesses_of_all_ranks_and_a_window_need_not_be_freed():
    code = (
        "import osc_rdma\n"
        "freed, kept = osc_rdma.GlobalArray(2), osc_rdma.GlobalArray(2)\n"
        "for turn in range(500): freed[0], kept[1]\n"
        "kept[0] = 1\n"
        "freed.free()\n"
    )
    outcome = run_python(2, *CHECKING, "-c", code)
    (line,) = outcome.reports("osc_rdma --check:")
    assert line.startswith("2,002 accesses checked. Not seen: most reads")
    assert "in this run" not in line
    assert (len(reports_in(outcome.output, "race")), outcome.status) == (1, 1)


@pytest.mark.parametrize("means", ["a_socket", "a_native_window", "shared_zeros", "an_early_method", "a_log_file"])
def test_a_means_of_order_that_cannot_be_followed_gets_no_report(means):
    outcome = run_program("unseen_order", 2, means, runner=(), OSC_RDMA_CHECK="1")
    assert_finished(outcome)
    assert not outcome.reports("osc_rdma:")
    assert ("since the program" in outcome.output) == (means != "a_log_file")


@pytest.mark.parametrize("members", ["all", "ends"])
def test_every_way_of_mpi4py_to_synchronise_gives_order(members):
    outcome = run_program("orders", 3, members, runner=CHECKING)
    assert_finished(outcome)
    assert not outcome.reports("osc_rdma:")
    assert "since" not in outcome.output


def test_a_missing_wait_is_found_after_its_put_has_arrived_and_the_closing_line_names_what_was_hit():
    code = (
        "import os, numpy as np, osc_rdma; from mpi4py.MPI import COMM_WORLD as comm\n"
        "with osc_rdma.GlobalArray((2, 9)) as array, osc_rdma.direct.Context():\n"
        "    if comm.rank: open(os.devnull, 'w').close(); pending = array.put_async(0, 1.0)\n"
        "    while not (comm.rank or np.asarray(array.local).any()): pass\n"
        "    comm.Barrier()\n"
        "    comm.rank or array[0]\n"
        "    comm.Barrier()\n"
    )
    outcome = run_python(2, *CHECKING, "-c", code)
    (line,) = outcome.reports("Nor, in this run:")
    assert re.fullmatch("races across the use of a file[^;]*; most stores to memory that is dynamic[^;]*", line)
    assert (len(reports_in(outcome.output, "race")), outcome.status) == (1, 1)


def test_what_nobody_flushes_arrives_and_memory_stays_bounded():
    outcome = run_program("unflushed", 2, runner=CHECKING)
    assert_finished(outcome)
    assert not outcome.reports("osc_rdma:")


def test_a_program_without_the_options_loads_neither_checker_nor_profile():
    code = "import sys, osc_rdma; osc_rdma.Win.Allocate(8).Free(); osc_rdma.GlobalArray(1).free(); print(*sys.modules)"
    loaded = {name.removeprefix("osc_rdma._diagnosis.") for name in run_python(1, "-c", code).output.split()}
    assert loaded & {"hangs", "checker", "timing"} == {"hangs"}


def test_a_rank_that_has_found_a_race_lets_the_others_finish():
    if "Open MPI" in run(["mpiexec", "--version"]).output:
        pytest.skip("Open MPI ends a job at the first status other than 0")
    code = (
        "import time\n"
        "from mpi4py import MPI\n"
        "win, rank, data = MPI.Win.Allocate(8, comm=MPI.COMM_WORLD), MPI.COMM_WORLD.rank, bytearray(1)\n"
        "win.Fence()\n"
        "if rank == 0: win.Put(data, 1); data[0] = 1\n"
        "win.Fence()\n"
        "win.Free()\n"
        "MPI.Finalize()\n"
        "if rank == 1: time.sleep(1); print('saved: all')\n"
    )
    outcome = run_python(2, *CHECKING, "-c", code)
    assert (outcome.status, outcome.reports("saved:")) == (1, ["all"])


def test_a_report_shows_the_programs_text_as_text(tmp_path):
    program = tmp_path / "two\nlines.py"
    program.write_text(
        "from mpi4py import MPI\n"
        "win = MPI.Win.Allocate(8, comm=MPI.COMM_WORLD)\n"
        "win.Fence()\n"
        "win.Put(b'a', 0)  # \x1b[2J\n"
        "win.Fence()\n"
    )
    (report,) = reports_in(run_python(2, *CHECKING, program).output, "race")
    assert report.count("two\\nlines.py:4: win.Put(b'a', 0)  # \\x1b[2J\n") == 2


@pytest.mark.parametrize(
    ("setting", "text"),
    [
        ("OSC_RDMA_CHECK=1", "the hints differ"),
        ("OSC_RDMA_CHECK=yes", "0 or 1"),
        ("OSC_RDMA_HANG_REPORT=-1", "positive"),
    ],
)
def test_a_setting_that_is_bad_on_one_rank_fails_on_all(setting, text):
    code = "import osc_rdma\ntry: osc_rdma.GlobalArray(1)\nexcept Exception as error: print(end=f'got: {error}\\n')"
    rank = ["-n", 1, "env"]
    outcome = run(["mpiexec", *rank, sys.executable, "-c", code, ":", *rank, setting, sys.executable, "-c", code])
    assert [text in error for error in outcome.reports("got:")] == [True, True]


@pytest.mark.parametrize("example", sorted(path.name for path in EXAMPLES.glob("*.py")))
def test_an_example_has_no_race(shared, example):
    outcome = shared.run_file(EXAMPLES / example, 3, runner=CHECKING)
    assert (outcome.status, outcome.reports("osc_rdma:")) == (0, [])
