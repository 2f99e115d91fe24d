"""Jobs on two test hosts, which `tools/two-hosts` makes from namespaces."""

import time

import pytest
from support.launch import (
    INFO,
    PYTEST,
    YIELDING,
    assert_finished,
    assert_passed,
    run,
    run_program,
    run_python,
    spmd_tests,
)

PORTS = "21000-21009"
EVERYTHING = ("--ipv6", "--dead-end", "--second-link")
# Commands that each rank runs on its host before it starts.
NO_IPV4 = f"ip -4 rule add ipproto tcp dport {PORTS} prohibit"
BLACK_HOLE = "for host in 1 2; do ip neighbour replace 10.77.1.$host lladdr 02:00:00:00:00:00 dev eth1; done"


def finished(options, name, *arguments, ranks=2, first="true", **settings):
    """Run a program on hosts with these options of the tool, each rank after the command `first`."""
    prefix = ("sh", "-ec", f'{first}; exec "$@"', "sh")
    outcome = run_program(name, ranks, *arguments, two_hosts=options, around_rank=prefix, **settings)
    assert_finished(outcome)
    return outcome


@pytest.mark.parametrize(
    ("interfaces", "first", "expected"),
    [
        pytest.param("", "true", {"10.77.0.2", "10.77.1.2", "fd77::2", "fd77:1::2"}, id="past a dead end"),
        pytest.param("", NO_IPV4, {"fd77::2", "fd77:1::2"}, id="IPv4 is blocked"),
        pytest.param("eth1", "ip -4 address flush dev eth1", {"fd77:1::2"}, id="a chosen interface without IPv4"),
        pytest.param("bridge0,eth1", BLACK_HOLE, {"fd77:1::2"}, id="the best address never answers"),
    ],
)
def test_a_working_address_is_found(interfaces, first, expected):
    settings = {"OSC_RDMA_TCP_INTERFACE": interfaces, "OSC_RDMA_TCP_PORTS": PORTS, "OSC_RDMA_TRANSPORTS": "^mpi"}
    lanes = finished(EVERYTHING, "addresses_used", first=first, **settings).reports("dialed:")
    assert len(lanes) == 2
    assert set(lanes) <= expected


def test_an_unknown_interface_is_refused_with_the_names_of_the_others():
    refusals = finished((), "tcp_ports", OSC_RDMA_TCP_INTERFACE="eht0").reports("refused:")
    assert ["OSC_RDMA_TCP_INTERFACE" in refusal and "eth0" in refusal for refusal in refusals] == [True, True]


def test_all_ranks_soon_agree_on_mpi_if_tcp_gets_no_answer():
    began = time.monotonic()
    outcome = finished(["--second-link"], "addresses_used", first=BLACK_HOLE, OSC_RDMA_TCP_INTERFACE="eth1")
    assert time.monotonic() - began < 20  # well before the timeout of a later connection
    assert ["mpi" in names and "tcp" not in names for names in outcome.reports("transports:")] == [True, True]


def test_info_says_why_tcp_cannot_connect():
    outcome = run_python(4, *INFO, two_hosts=["--dead-end"], OSC_RDMA_TCP_INTERFACE="bridge0")
    assert outcome.status == 0
    (reason,) = outcome.reports("tcp: ruled out:")
    assert "out of reach" in reason
    assert "172.17.0.1" in reason


@pytest.mark.parametrize("moment", ["idle", "sending", "fence", "lock"])
def test_a_link_that_goes_down_ends_the_wait_after_about_the_timeout(moment):
    finished(["--second-link"], "link_down", moment, OSC_RDMA_TCP_INTERFACE="eth1", OSC_RDMA_TIMEOUT="2")


def test_a_link_that_goes_down_under_ofi_ends_the_wait():
    settings = {"OSC_RDMA_TRANSPORTS": "ofi", "OSC_RDMA_OFI_DEVICE": "eth1", "OSC_RDMA_TIMEOUT": "1"}
    finished(["--second-link"], "link_down", "sending", **settings)


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_creation_that_one_rank_leaves_or_fails_in_is_an_error_on_the_others(ranks):
    finished((), "troubled_creation", ranks=ranks, **YIELDING)


def test_windows_work_over_two_hosts_with_two_ranks_each():
    tests = spmd_tests("win_operations", "win_synchronisation", "win_regions")
    assert_passed(run_python(4, *PYTEST, *tests, two_hosts=()))


def test_arrays_stores_and_sharing_work_over_two_hosts_with_two_ranks_each():
    tests = *spmd_tests("share", "store", "array_random"), "-k", "not (fixed or tuple or array-)"
    assert_passed(run_python(4, *PYTEST, *tests, two_hosts=(), OSC_RDMA_TEST_EXAMPLES="10"))


@pytest.mark.parametrize("program", ["neighbour_floods", "attach_while_read"])
def test_the_faults_of_the_mpi_beneath_are_avoided(program):
    finished((), program, ranks=4, OSC_RDMA_TRANSPORTS="^tcp", **YIELDING)


@pytest.mark.parametrize("accumulate", ["auto", "native"])
def test_the_faults_of_the_mpi_beneath_are_avoided_on_datagrams(accumulate):
    if "Open MPI" not in run(["mpiexec", "--version"]).output:
        pytest.skip("only Open MPI's windows run on libfabric's rxd")
    rxd = {"FI_PROVIDER": "udp;ofi_rxd", "OMPI_MCA_btl_ofi_provider_include": "udp;ofi_rxd", "OMPI_MCA_pml": "ob1"}
    finished((), "atomics_after_transfers", OSC_RDMA_TRANSPORTS="mpi", OSC_RDMA_ACCUMULATE=accumulate, **rxd)
