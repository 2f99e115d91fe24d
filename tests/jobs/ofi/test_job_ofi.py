"""`ofi` on libfabric's own tcp provider, on loopback."""

from support.launch import assert_finished, run_program, run_python

FORCED = {"OSC_RDMA_TRANSPORTS": "ofi", "OSC_RDMA_OFI_DEVICE": "lo"}


def test_it_conforms():
    outcome = run_python(2, "-m", "osc_rdma.testing", "ofi")
    assert outcome.status == 0
    assert "ofi passed all" in outcome.output


def test_forced_on_one_host_it_listens_on_loopback_only():
    outcome = run_program("tcp_ports", 2, OSC_RDMA_TRANSPORTS="ofi", OSC_RDMA_OFI_PROVIDER="tcp")
    assert_finished(outcome)
    assert {found.split()[0] for found in outcome.reports("listening:")} == {"127.0.0.1"}


def test_a_target_that_holds_the_gil_serves():
    assert_finished(run_program("busy_target", 2, **FORCED))
