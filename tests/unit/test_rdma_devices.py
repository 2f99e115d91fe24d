"""Which RDMA devices count, on made-up trees of sysfs and /dev."""

import pytest

from osc_rdma._system import rdma_devices
from osc_rdma._transports.mpi import open_mpi

ACTIVE, DOWN, ARMED, DEFERRED = "4: ACTIVE", "1: DOWN", "3: ARMED", "5: ACTIVE_DEFER"


class Host:
    def __init__(self, root):
        self.root = root

    def write(self, name, text=""):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")

    def add_card(self, name, number, *states):
        for port, state in enumerate(states, 1):
            self.write(f"sys/class/infiniband/{name}/ports/{port}/state", state)
        self.write("sys/class/infiniband_verbs/abi_version", "6")
        self.write(f"sys/class/infiniband_verbs/uverbs{number}/ibdev", name)
        self.write(f"dev/infiniband/uverbs{number}")

    def add_slingshot(self, name, link=None):
        self.write(f"sys/class/cxi/{name}/uevent")
        if link:
            self.write(f"sys/class/cxi/{name}/device/port/0/link/state", link)
        self.write(f"dev/{name}")


def forget():
    rdma_devices.usable.cache_clear()
    rdma_devices._survey.cache_clear()


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setattr(rdma_devices, "_ROOT", tmp_path)
    forget()
    yield Host(tmp_path)
    forget()


def test_a_host_without_devices_says_so(host):
    assert rdma_devices.usable() == []
    assert rdma_devices.why_none() == "this host has no RDMA device"
    assert not rdma_devices.any_listed()


def test_one_active_port_is_enough(host):
    host.add_card("mlx5_1", 0, DOWN, ACTIVE)
    host.add_card("mlx5_0", 1, ACTIVE)
    host.add_card("mlx5_2", 2, DOWN)
    assert rdma_devices.usable() == ["mlx5_0", "mlx5_1"]


@pytest.mark.parametrize("state", [DOWN, ARMED, DEFERRED, ""])
def test_a_card_without_an_active_port_does_not_count(host, state):
    host.add_card("mlx5_0", 0, state)
    assert rdma_devices.any_listed()
    assert rdma_devices.usable() == []
    assert rdma_devices.why_none() == "no active port on mlx5_0"


def test_a_container_needs_the_file_of_the_very_card_that_is_active(host):
    host.add_card("mlx5_0", 1, ACTIVE)
    host.add_card("mlx5_1", 0, DOWN)
    file = host.root / "dev/infiniband/uverbs1"
    file.unlink()
    assert rdma_devices.usable() == []
    assert rdma_devices.why_none() == f"cannot open {file}: No such file or directory; no active port on mlx5_1"


def test_a_file_that_exists_must_also_open(host):
    host.add_card("rxe0", 0, ACTIVE)
    file = host.root / "dev/infiniband/uverbs0"
    file.unlink()
    file.mkdir()  # even root can't open this for writing
    assert rdma_devices.usable() == []
    assert rdma_devices.why_none() == f"cannot open {file}: Is a directory"


def test_a_card_that_only_the_kernel_can_use_does_not_count(host):
    host.write("sys/class/infiniband/mlx5_0/ports/1/state", ACTIVE)
    assert rdma_devices.usable() == []
    assert "ib_uverbs" in rdma_devices.why_none()


def test_slingshot_cards_count_unless_they_are_down_or_cannot_be_opened(host):
    for number, link in enumerate(["up", None, "down", "up"]):
        host.add_slingshot(f"cxi{number}", link)
    (host.root / "dev/cxi3").unlink()
    assert rdma_devices.usable() == ["cxi0", "cxi1"]


def test_the_answers_stay_the_same_when_a_port_comes_up_later(host):
    host.add_card("mlx5_0", 0, DOWN)
    assert rdma_devices.usable() == []
    host.add_card("mlx5_0", 0, ACTIVE)
    assert rdma_devices.usable() == []
    assert rdma_devices.why_none() == "no active port on mlx5_0"


@pytest.mark.parametrize(("driver", "expected"), [("efa", False), ("hfi1", False), ("mlx5_core", True)])
def test_the_driver_and_not_the_name_says_whether_open_mpi_may_use_rxd(host, monkeypatch, driver, expected):
    monkeypatch.delenv("FI_PROVIDER", raising=False)
    host.add_card("rdmap0s6", 0, ACTIVE)
    device = host.root / "sys/class/infiniband/rdmap0s6/device"
    device.mkdir()
    (device / "driver").symlink_to(f"../../../bus/pci/drivers/{driver}")
    assert open_mpi.may_use_rxd() is expected
