"""The Info keys of a window."""

from __future__ import annotations

import os
import re
from collections.abc import Callable

from mpi4py import MPI

from osc_rdma._core.domain import Domain
from osc_rdma._core.window_spec import LEAST_ALIGNMENT
from osc_rdma._system import settings
from osc_rdma._system.errors import Error, wrong_type
from osc_rdma._transports.plan import Settings

TRANSPORTS, ACCUMULATE, CONNECT = "osc_rdma_transports", "osc_rdma_accumulate", "osc_rdma_connect"
CHECKS, REQUESTS, NATIVE = "osc_rdma_checks", "osc_rdma_requests", "osc_rdma_native"
ALIGNMENT, NONCONTIGUOUS = "mpi_minimum_memory_alignment", "alloc_shared_noncontig"
MEMORY_KINDS = "mpi_memory_alloc_kinds"
ASKS_FOR_NATIVE = f"it has the Info key {NATIVE}=true"  # the failure by which a rank tells the others


def _one_of(*values: str) -> tuple[Callable[[str], object], str]:
    return values.__contains__, " or ".join(filter(None, values))


def _is_power_of_two(text: str) -> bool:
    return text.isdecimal() and int(text).bit_count() == 1 and int(text) <= 1 << 40


_BOOLEAN = _one_of("true", "false")
_ANYTHING = bool, "not empty"
_ORDERINGS = re.compile(r"none|([rw]a[rw], *)*[rw]a[rw]").fullmatch, "none, or a list of rar, raw, war and waw"
# The default of each key, a check of its value, and how to say what is valid.
_KEYS: dict[str, tuple[str, Callable[[str], object], str]] = {
    "no_locks": ("false", *_BOOLEAN),
    "accumulate_ordering": ("rar,raw,war,waw", *_ORDERINGS),
    "accumulate_ops": ("same_op_no_op", *_one_of("same_op", "same_op_no_op")),
    "mpi_accumulate_granularity": ("0", str.isdecimal, "a number of bytes"),
    "same_size": ("false", *_BOOLEAN),
    "same_disp_unit": ("false", *_BOOLEAN),
    MEMORY_KINDS: ("mpi,system", *_ANYTHING),
    "mpi_assert_memory_alloc_kinds": ("", *_ANYTHING),
    NONCONTIGUOUS: ("false", *_BOOLEAN),
    ALIGNMENT: (str(LEAST_ALIGNMENT), _is_power_of_two, "a power of two"),
    TRANSPORTS: ("", *_ANYTHING),
    CONNECT: ("", *_one_of(*settings.WINDOW_CHOICES["connect"])),
    ACCUMULATE: ("", *_one_of(*settings.WINDOW_CHOICES["accumulate"])),
    CHECKS: ("strict", *_one_of("strict", "lenient")),
    REQUESTS: ("overlap", *_one_of("overlap", "finished")),
    NATIVE: ("false", *_BOOLEAN),
}
_DEFAULTS = {key: default for key, (default, _, _) in _KEYS.items() if default}
_SHARED = (TRANSPORTS, ACCUMULATE, CONNECT)  # all ranks must agree on these
VARIABLES = (*(key.upper().encode() for key in (*_SHARED, CHECKS, REQUESTS)), b"OSC_RDMA_CHECK")
_FIXED_AT_CREATION = (NONCONTIGUOUS, ALIGNMENT, *_SHARED, NATIVE, MEMORY_KINDS)


class Hints:
    """A value for each key, and what creation needs of them. Windows share one, so it never changes."""

    def __init__(self, values: dict[str, str]) -> None:
        self.values, self.alignment, self.apart = values, alignment(values), values[NONCONTIGUOUS] == "true"
        self.settings = Settings(values[TRANSPORTS], values[ACCUMULATE], values[CONNECT], settings.checks_races())
        self.digest = self.settings.digest()
        self.lenient = values[CHECKS] == "lenient"
        self.overlaps = values[REQUESTS] == "overlap"

    def updated(self, values: dict[str, str]) -> Hints:
        return Hints(self.values | values) if values else self

    def changed_by(self, info: MPI.Info) -> Hints:
        return self.updated({key: value for key, value in given(info).items() if key not in _FIXED_AT_CREATION})

    def in_effect(self, domain: Domain) -> dict[str, str]:
        """The values, with what came of them in place of what was asked."""
        plan, spec = domain.plan, domain.spec
        device_kinds = sorted(domain.opened_devices.memory_kinds) if domain.opened_devices else []
        return self.values | {
            MEMORY_KINDS: ",".join(dict.fromkeys([*self.values[MEMORY_KINDS].split(","), *device_kinds])),
            TRANSPORTS: ",".join(plan.names),
            ACCUMULATE: plan.accumulates.value,
            REQUESTS: self.values[REQUESTS] if domain.team.threaded else "finished",
            NONCONTIGUOUS: str(spec.apart).lower(),
            ALIGNMENT: str(spec.alignment),
        }


def given(info: MPI.Info) -> dict[str, str]:
    """The hints of `info` that windows know."""
    if not isinstance(info, MPI.Info):
        raise wrong_type("info", MPI.Info, info)
    return _checked({key: value.strip() for key, value in info.items() if key in _KEYS}) if info else {}


def asks_for_native(info: object) -> bool:
    """This never raises: what is wrong with `info` is left to creation, which tells all ranks."""
    return isinstance(info, MPI.Info) and bool(info) and (info.Get(NATIVE) or "").strip() == "true"


def from_environment() -> Hints:
    """What the VARIABLES say."""
    shared = dict(zip(_SHARED, Settings.from_environment()[:-1], strict=True))
    own = {key: value for key in (CHECKS, REQUESTS) if (value := os.environ.get(key.upper()))}
    return Hints(_DEFAULTS | shared | _checked(own))


def alignment(hints: dict[str, str]) -> int:
    return max(int(hints.get(ALIGNMENT, 0)), LEAST_ALIGNMENT)


def _checked(hints: dict[str, str]) -> dict[str, str]:
    """A standard hint is advice, and an odd one is dropped. Our own keys are settings, whose mistakes must show."""
    accepted = {}
    for key, value in hints.items():
        _, is_valid, valid = _KEYS[key]
        if is_valid(value):
            accepted[key] = value
        elif key.startswith("osc_rdma_"):
            raise Error(MPI.ERR_INFO_VALUE, f"{key} must be {valid}, not {value!r}")
    return accepted
