"""The RDMA devices of this host. One is usable if a port of it is active, and this process can open its device file.

sysfs alone doesn't tell: a container sees its host's devices there, whether or not it was given their files.
The devices are looked at once, so that all answers in a process agree.
"""

from __future__ import annotations

import functools
import os
from pathlib import Path

_ROOT = Path("/")
_ACTIVE = "4: ACTIVE"


@functools.cache
def usable() -> list[str]:
    """The names of the devices that count, in order."""
    return [name for name, obstacle in _survey().items() if obstacle is None]


def why_none() -> str:
    """One line for users, on why `usable` is empty."""
    return "; ".join(filter(None, _survey().values())) or "this host has no RDMA device"


def any_listed() -> bool:
    """Whether the host has a device, usable or not."""
    return bool(_survey())


def driver(name: str) -> str:
    """A device's name may be only its place on the bus, as EFA's `rdmap0s6`. Without a driver, this is the name."""
    link = _ROOT / "sys/class/infiniband" / name / "device/driver"
    return link.readlink().name if link.is_symlink() else name


def merit(name: str) -> tuple[bool, float]:
    """Of the device's best active port: whether it is InfiniBand, and its Gb/s. The least, if sysfs doesn't say."""
    ports = _active_ports(_ROOT / "sys/class/infiniband" / name)
    found = ((_read(port / "link_layer"), _read(port / "rate").partition(" ")[0]) for port in ports)
    return max(((layer == "InfiniBand", float(rate or 0)) for layer, rate in found), default=(False, 0.0))


@functools.cache
def _survey() -> dict[str, str | None]:
    """Each device, and what keeps this process from using it."""
    verbs = {device.name: _verbs_obstacle(device) for device in _listed("infiniband")}
    slingshot = {device.name: _slingshot_obstacle(device) for device in _listed("cxi")}
    return verbs | slingshot


def _active_ports(device: Path) -> list[Path]:
    return [port for port in device.glob("ports/*") if _read(port / "state") == _ACTIVE]


def _verbs_obstacle(device: Path) -> str | None:
    if not _active_ports(device):
        return f"no active port on {device.name}"
    for entry in _listed("infiniband_verbs"):
        if _read(entry / "ibdev") == device.name:
            return _opening_obstacle(_ROOT / "dev/infiniband" / entry.name)
    return f"cannot open {device.name}: it has no device file (is the module ib_uverbs loaded?)"


def _slingshot_obstacle(device: Path) -> str | None:
    """Only some drivers state the link. Where none is stated, it is taken to be up."""
    links = [_read(state) for state in device.glob("device/port/*/link/state")]
    if links and "up" not in links:
        return f"no active port on {device.name}"
    return _opening_obstacle(_ROOT / "dev" / device.name)


def _opening_obstacle(file: Path) -> str | None:
    """The file is really opened, because a cgroup may refuse a device that its permissions allow."""
    try:
        os.close(os.open(file, os.O_RDWR))
    except OSError as error:
        return f"cannot open {file}: {error.strerror}"
    return None


def _listed(kind: str) -> list[Path]:
    try:
        return sorted((_ROOT / "sys/class" / kind).iterdir())
    except OSError:
        return []


def _read(attribute: Path) -> str:
    """A driver may fail a read, as while its card is reset."""
    try:
        return attribute.read_text().strip()
    except OSError:
        return ""
