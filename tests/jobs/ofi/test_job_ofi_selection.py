"""When `ofi` is chosen, on which provider and device, and what `--info` says if it is not."""

import re

import pytest
from support.launch import assert_finished, run_program

FOUR_CARDS = b"mlx5_0,mlx5_0-xrc,mlx5_1,mlx5_2,mlx5_3"
LOSES_WRITES = 2  # of `support.limited.Fault`, whose import would start MPI here


def info(ranks, options, **settings):
    outcome = run_program("ofi_info", ranks, repr(options), **settings)
    assert outcome.status == 0
    return outcome


def far_transports(outcome):
    """Of a job with one rank on each of two hosts."""
    routes = outcome.reports("ordinary memory by")
    assert len(routes) == 4
    return {route.partition(";")[0] for route in routes} - {"shm"}


def devices(outcome):
    return re.findall(r"ofi: provider verbs;ofi_rxm on (\S+), from libfabric \d+\.\d+ \(.*liblimited", outcome.output)


def test_without_a_device_tcp_is_used():
    outcome = info(2, {})
    assert far_transports(outcome) == {"tcp"}
    assert outcome.reports("ofi: ruled out:") == ["this host has no RDMA device"]


def test_a_host_without_a_device_is_named(card):
    outcome = info(2, {"profile": "verbs", "without": [1]}, **card)
    assert far_transports(outcome) == {"tcp"}
    assert outcome.reports("ofi: ruled out:") == ["on rank 1, this host has no RDMA device"]


def test_with_cards_it_is_the_default_and_the_ranks_of_a_host_spread_over_them(card):
    outcome = info(4, {"profile": "verbs", "changes": {"domains": FOUR_CARDS}}, **card)
    assert devices(outcome) == 2 * ["mlx5_0", "mlx5_1"]
    assert outcome.reports("tcp: ruled out:")


def test_only_the_fastest_infiniband_cards_are_taken(card, tmp_path):
    kinds = [("Ethernet", 400), ("InfiniBand", 56), ("InfiniBand", 200), ("InfiniBand", 200)]
    for number, (layer, rate) in enumerate(kinds):
        port = tmp_path / f"sys/class/infiniband/mlx5_{number}/ports/1"
        port.mkdir(parents=True)
        for name, text in {"state": "4: ACTIVE", "link_layer": layer, "rate": f"{rate} Gb/sec (4X)"}.items():
            (port / name).write_text(text + "\n")
    outcome = info(4, {"profile": "verbs", "changes": {"domains": FOUR_CARDS}, "root": str(tmp_path)}, **card)
    assert devices(outcome) == 2 * ["mlx5_2", "mlx5_3"]


def test_the_settings_choose_the_provider_and_the_devices(card):
    settings = {"OSC_RDMA_OFI_PROVIDER": "verbs", "OSC_RDMA_OFI_DEVICE": "mlx5_2,mlx5_9"}
    outcome = info(2, {"profile": "verbs", "changes": {"domains": FOUR_CARDS}}, **card, **settings)
    assert far_transports(outcome) == {"ofi"}
    assert devices(outcome) == 2 * ["mlx5_2"]


def test_a_job_on_one_host_leaves_a_named_provider_closed():
    outcome = run_program("tcp_ports", 2, OSC_RDMA_OFI_PROVIDER="tcp")
    assert_finished(outcome)
    assert not outcome.reports("listening:") + outcome.reports("refused:")


@pytest.mark.parametrize(
    ("options", "settings", "reason"),
    [
        pytest.param({}, {"OSC_RDMA_OFI_PROVIDER": "vrebs"}, "has no provider vrebs", id="unknown provider"),
        pytest.param({}, {"OSC_RDMA_OFI_DEVICE": "mlx5_9"}, "has no provider .* on mlx5_9", id="unknown device"),
        pytest.param({"library": "libabsent.so.1"}, {}, "libabsent.so.1: cannot open", id="no library"),
        pytest.param({"on_last": {"least_version": 1 << 16 | 16}}, {}, "on rank 1, .* older than 1.17", id="too old"),
        pytest.param({"on_last": {"provider": b"efa"}}, {}, "providers differ: .*rank 1 has efa", id="mixed"),
        pytest.param({"on_last": {"most_registered": 65536}}, {}, "on rank 1, .*ulimit -l", id="no locked memory"),
        pytest.param({"profile": "cxi", "on_last": {"contexts": 0}}, {}, "rank 1, .*a context", id="card full"),
        pytest.param({"on_last": {"fault": LOSES_WRITES}}, {}, "rank 1 .*wrong bytes", id="lost writes"),
        pytest.param({"on_last": {"refusals": 1 << 60}, "trial_seconds": 1}, {}, "no answer in 1 s", id="no route"),
    ],
)
def test_all_ranks_agree_on_tcp_and_say_why(card, options, settings, reason):
    outcome = info(2, {"profile": "verbs"} | options, **card, **settings)
    assert far_transports(outcome) == {"tcp"}
    (given,) = outcome.reports("ofi: ruled out:")
    assert re.search(reason, given)
