"""The environment variables that hold for the whole process."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TypeVar

from mpi4py import MPI

from osc_rdma._system.errors import Error

_T = TypeVar("_T")
WINDOW_CHOICES = {"accumulate": ("auto", "fragments", "native"), "connect": ("lazy", "eager")}  # the default first


def _read(name: str, default: str, parse: Callable[[str], _T], valid: Callable[[_T], bool], expected: str) -> _T:
    text = os.environ.get(name) or default
    try:
        if valid(value := parse(text)):
            return value
    except ValueError:
        pass
    raise Error(MPI.ERR_INFO_VALUE, f"{name} must be {expected}, not {text!r}")


def _is_on(name: str) -> bool:
    return _read(name, "0", str, {"0", "1"}.__contains__, "0 or 1") == "1"


def _names(name: str) -> list[str]:
    return [each for each in os.environ.get(name, "").split(",") if each]


def timeout() -> float:
    """Seconds of silence from a peer's host after which the peer counts as lost."""
    return _read("OSC_RDMA_TIMEOUT", "30", float, lambda seconds: 1 <= seconds <= 86400, "from 1 to 86400 seconds")


def agent_nice() -> int:
    """By default that of the program, so that the two share a processor evenly."""
    own = str(os.getpriority(os.PRIO_PROCESS, 0))
    return _read("OSC_RDMA_AGENT_NICE", own, int, lambda nice: -20 <= nice <= 19, "from -20 to 19")


def allows_ptrace() -> bool:
    return _is_on("OSC_RDMA_ALLOW_PTRACE")


def checks_races() -> bool:
    return _is_on("OSC_RDMA_CHECK")


def hang_report() -> float:
    """Seconds after which any wait is reported."""
    return _read("OSC_RDMA_HANG_REPORT", "inf", float, lambda seconds: seconds > 0, "a positive number of seconds")


def for_windows(name: str) -> str:
    """The default of a setting that all ranks of a window must agree on."""
    choices = WINDOW_CHOICES[name]
    return _read(f"OSC_RDMA_{name.upper()}", choices[0], str.strip, choices.__contains__, " or ".join(choices))


def tcp_ports() -> range:
    def parse(text: str) -> range:
        first, _, last = text.partition("-")
        return range(int(first), int(last or first) + 1)

    return _read("OSC_RDMA_TCP_PORTS", "0", parse, lambda ports: 0 <= ports.start < ports.stop <= 65536, "FIRST-LAST")


def tcp_interfaces() -> list[str]:
    return _names("OSC_RDMA_TCP_INTERFACE")


def ofi_provider() -> str:
    return os.environ.get("OSC_RDMA_OFI_PROVIDER", "")


def ofi_devices() -> list[str]:
    return _names("OSC_RDMA_OFI_DEVICE")
