"""`--check` reports each race of a program once, with its lines, and says nothing of a correct one."""

import ast
import sys

import pytest
from support.launch import PROGRAMS, TESTS, assert_finished, run, run_program, run_python
from support.reporting import FINISHED
from support.reports import functions_of, lines_named, reports_in

CHECKING = ("-m", "osc_rdma", "--check")
EXAMPLES = TESTS.parent / "examples"


def expected_reports():
    """By program: a part of the report, and its lines."""
    names = {}
    for node in ast.parse((PROGRAMS / "races.py").read_text()).body:
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Tuple):
            exec(ast.unparse(node), names)
    return {
        name: (eval(ast.unparse(node.decorator_list[0].args[0]), names), lines)
        for name, (node, lines) in functions_of("races").items()
        if lines
    }


@pytest.mark.parametrize("transports", ["", "tcp"], ids="through-{}".format)
@pytest.mark.alone
def test_each_racy_program_gets_its_one_report(transports):
    outcome = run_program("races", 3, "racy", runner=CHECKING, OSC_RDMA_TRANSPORTS=transports)
    reports, expected = reports_in(outcome.output, "race"), expected_reports()
    for name, (text, lines) in expected.items():
        own = [report for report in reports if lines_named(report, "races") & lines]
        assert [(text in report, lines_named(report, "races")) for report in own] == [(True, lines)], name
    assert len(reports) == len(expected) >= 40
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
    code = f"import osc_rdma; osc_rdma.install(); import races; [races.PROGRAMS[name][0](True) for name in {names}]"
    outcome = run([TESTS.parent / "tools" / "two-hosts", 2, sys.executable, "-c", code], OSC_RDMA_CHECK="1")
    if outcome.status == 77:
        pytest.skip(outcome.output.strip())
    found = sorted((lines_named(report, "races") for report in reports_in(outcome.output, "race")), key=min)
    assert found == [expected_reports()[name][1] for name in names]
    assert outcome.status


def test_what_nobody_flushes_arrives_and_memory_stays_bounded():
    outcome = run_program("unflushed", 2, runner=CHECKING)
    assert_finished(outcome)
    assert not outcome.reports("osc_rdma:")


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
def test_an_example_has_no_race(example):
    outcome = run_python(3, *CHECKING, EXAMPLES / example)
    assert (outcome.status, outcome.reports("osc_rdma:")) == (0, [])
