"""The ports and connections of `tcp`, on loopback."""

import socket

import pytest
from support.launch import assert_finished, run_program

FORCED = {"OSC_RDMA_TRANSPORTS": "tcp"}


def listening(outcome):
    assert_finished(outcome)
    assert not outcome.reports("refused:")
    return [(address, int(port)) for address, port in map(str.split, outcome.reports("listening:"))]


@pytest.fixture
def taken_port():
    """A port that is in use. Those after it are below the range that the kernel hands out, so likely to be free."""
    for port in range(21000, 22000, 10):
        try:
            listener = socket.create_server(("127.0.0.1", port))
        except OSError:
            continue
        with listener:
            yield port
        return


def test_a_job_on_one_host_opens_no_port():
    assert listening(run_program("tcp_ports", 2)) == []


def test_forced_on_one_host_it_listens_on_loopback_only():
    assert [address for address, _ in listening(run_program("tcp_ports", 2, **FORCED))] == ["127.0.0.1"] * 2


def test_only_the_chosen_interface_and_free_ports_of_the_range_are_used(taken_port):
    found = listening(run_program("tcp_ports", 2, "apart", OSC_RDMA_TCP_PORTS=f"{taken_port}-{taken_port + 9}"))
    assert {address for address, _ in found} <= {"127.0.0.1", "::1"}
    ports = {port for _, port in found}
    assert len(ports) == 2
    assert ports <= set(range(taken_port + 1, taken_port + 10))


def test_a_drawn_port_that_is_in_use_on_another_address_is_drawn_again():
    found = listening(run_program("tcp_ports", 2, "apart", "contested", **FORCED))
    assert sorted(address for address, _ in found) == ["127.0.0.1", "127.0.0.1", "127.0.0.2", "127.0.0.2"]


def test_a_range_without_a_free_port_is_named(taken_port):
    refusals = run_program("tcp_ports", 2, OSC_RDMA_TCP_PORTS=str(taken_port), **FORCED).reports("refused:")
    assert [f"{taken_port} are all in use" in refusal for refusal in refusals] == [True, True]


@pytest.mark.parametrize(("variable", "value"), [("OSC_RDMA_TCP_PORTS", "9-8"), ("OSC_RDMA_TIMEOUT", "0")])
def test_a_bad_setting_is_refused_on_all_ranks(variable, value):
    refusals = run_program("tcp_ports", 2, **FORCED, **{variable: value}).reports("refused:")
    assert [variable in refusal for refusal in refusals] == [True, True]


def test_connections_are_made_on_first_use_once_for_all_windows():
    assert_finished(run_program("tcp_connections", 3, **FORCED))
