"""The conformance suite tells sound transports from broken ones."""

import sys

import pytest
from support.launch import TESTS, run, run_program, run_python
from support.plugins import installed, transports_used

CONFORMANCE = ("-m", "osc_rdma.testing")
TRANSFER_CHECKS = {
    "a flushed put has written exactly its bytes",
    "a flushed get has read exactly its bytes",
    "thousands of operations may be pending",
    "offsets may pass 32 bits",
}
ATOMIC_CHECKS = {
    "atomics use all 64 bits and no more",
    "atomics are atomic with each other",
    "compare swap is atomic with the targets stores",
    "overlapping registrations end one at a time",
    "any thread may call",
    "instances are independent",
}
PASSIVE_CHECKS = {"the target need not take part", "compare swap is atomic with the targets stores"}


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    return installed(TESTS.parent / "examples" / "plugin", tmp_path_factory.mktemp("example"))


def check(name, *options, **settings):
    return run([sys.executable, *CONFORMANCE, name, *options], **settings)


def assert_conforms(outcome, name, ranks=2, unclaimed=frozenset()):
    assert outcome.status == 0
    assert set(outcome.reports("pass primitives:")) == (TRANSFER_CHECKS | ATOMIC_CHECKS | PASSIVE_CHECKS) - unclaimed
    assert outcome.reports(f"{name} passed all") == [f"{len(outcome.reports('pass '))} checks on {ranks} ranks"]


@pytest.mark.parametrize(
    ("name", "unclaimed"),
    [
        ("shm", set()),
        ("cma", ATOMIC_CHECKS),
        ("fifo", set()),
        ("tcp", set()),
        pytest.param("mpi", PASSIVE_CHECKS, id="native"),  # pytest-mpi skips "mpi"
    ],
)
def test_built_in_transports_conform(name, unclaimed):
    outcome = run_python(2, *CONFORMANCE, name)
    if name == "cma" and outcome.status and "cma" not in transports_used():
        pytest.skip("cross-memory attach is denied here")
    assert_conforms(outcome, name, unclaimed=unclaimed)


def test_strict_conforms():
    assert_conforms(check("strict", "-n", 2, OSC_RDMA_STRICT="alignment=64,fragment=4100,depth=30"), "strict")


def test_the_example_conforms(example):
    assert_conforms(check("unix", PYTHONPATH=example), "unix", ranks=3)


def test_the_example_serves_only_its_windows_ranks_and_registered_memory(example):
    outcome = run_program("example_guards", 2, PYTHONPATH=example)
    assert outcome.status == 0
    assert len(outcome.reports("guards held")) == 2


@pytest.mark.parametrize(
    ("name", "failing_check"),
    [
        ("lazy_flush", "a flushed put"),
        ("short_put", "a flushed put"),
        ("wide_put", "a flushed put"),
        ("short_get", "a flushed get"),
        ("narrow_add", "atomics use all 64 bits"),
        ("narrow_offset", "offsets may pass 32 bits"),
        ("racy_add", "atomics are atomic with each other"),
        ("racy_swap", "compare swap is atomic with the targets stores"),
    ],
)
def test_a_broken_transport_fails_the_check_for_its_fault(install, name, failing_check):
    outcome = check(name, "-n", 2, PYTHONPATH=install(**{name: name.title().replace("_", "")}))
    failures = outcome.reports("FAIL primitives:")
    assert outcome.status != 0
    assert failures
    assert all(line.startswith(failing_check) and "instead of" in line for line in failures)


def test_a_fault_that_only_a_window_meets_fails_too(install):
    outcome = check("few_keys", "-n", 2, PYTHONPATH=install(few_keys="FewKeys"))
    assert outcome.status != 0
    assert outcome.reports("FAIL")[0].startswith("dynamic window: regions come and go")


def test_a_hang_is_a_failure(install):
    outcome = check("stuck", "-n", 2, "--time-limit", 0.5, PYTHONPATH=install(stuck="Stuck"))
    assert outcome.status != 0
    assert "still running after 0.5 s" in outcome.reports("FAIL")[0]


def test_an_unknown_transport_fails_and_the_known_ones_are_named():
    outcome = check("smh", "-n", 2)
    assert outcome.status != 0
    assert "shm" in outcome.reports("FAIL smh")[0]
