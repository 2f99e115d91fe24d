"""Makes `ofi` run on `limited_fabric.c`, which behaves like the provider of a card. Nothing here is hardware.

The profiles follow the manual pages fi_verbs, fi_rxm, fi_cxi, fi_efa and fi_opx, and those providers' sources, with
smaller limits.
"""

import ctypes
import enum
import mmap
import os
from types import SimpleNamespace

from osc_rdma._system import rdma_devices
from osc_rdma._transports.ofi import choice, pinning

LOCAL, VIRT_ADDR, ALLOCATED, PROV_KEY, ENDPOINT = 0x4, 0x10, 0x20, 0x40, 0x200
BASIC = VIRT_ADDR | ALLOCATED | PROV_KEY
CONTEXT2 = 1 << 52
MOST_GRANTS, GRANT_BYTES = 1 << 20, 24

Wait = enum.IntEnum(
    "Wait", "WAITS REFUSES_TO_WAIT HAS_NO_DESCRIPTOR CANNOT_TRY ALWAYS_READY WAITS_WITHOUT_SHM", start=0
)
Fault = enum.IntEnum(
    "Fault", "SOUND SILENT LOSES_WRITES BROKEN LOSES_A_MESSAGE DELAYS_A_MESSAGE DELAYS_A_WRITE LANDS_LATE", start=0
)


def _fields(kind, names):
    return [(name, kind) for name in names.split()]


class Profile(ctypes.Structure):
    """`domains` and `fabrics` are lists with commas. `refusals` counts the answers "try again" before each connection.

    Unless it is 0, `least_version` is the library's version, and must be asked for.
    """

    _fields_ = (
        *_fields(ctypes.c_char_p, "provider domains fabrics"),
        *_fields(ctypes.c_uint64, "mode mr_mode key_size first_key largest inject_size queue_size most_registered"),
        *_fields(ctypes.c_uint64, "delivers orders wait refusals least_version contexts fault grants most_grants"),
    )


class State(ctypes.Structure):
    _fields_ = (
        *_fields(
            ctypes.c_uint64, "regions registered_bytes in_flight overtaken domains polls has_descriptor last_size"
        ),
        ("last_message", ctypes.c_ubyte * 256),
    )


USUAL = {
    "fabrics": b"fabric",
    "key_size": 8,
    "largest": 1 << 30,
    "inject_size": 64,
    "queue_size": 1024,
    "most_registered": 1 << 62,
    "contexts": 1,
    "delivers": True,
    "orders": True,
}
VERBS = {
    "provider": b"verbs;ofi_rxm",
    "domains": b"mlx5_0,mlx5_0-xrc",
    "mr_mode": LOCAL | BASIC,
    "key_size": 4,
    "inject_size": 256,
    "refusals": 5,
}
PROFILES = {
    "verbs": VERBS,
    "undelivered": VERBS | {"delivers": False, "first_key": 0xF000_0000, "largest": 1 << 20},
    "cxi": {
        "provider": b"cxi",
        "domains": b"cxi0",
        "mr_mode": ENDPOINT | ALLOCATED | PROV_KEY,
        "first_key": 0xC000_0000_0000_0000,
        "inject_size": 192,
        "orders": False,
    },
    "efa": {
        "provider": b"efa",
        "domains": b"rdmap0s6-rdm",
        "fabrics": b"efa-direct,efa",
        "mr_mode": LOCAL | BASIC,
        "key_size": 4,
        "largest": 8928,
        "inject_size": 32,
        "queue_size": 24,
        "orders": False,
        "wait": Wait.REFUSES_TO_WAIT,
        "least_version": 1 << 16 | 18,
    },
    "opx": {
        "provider": b"opx",
        "domains": b"hfi1_0",
        "mode": CONTEXT2,
        "key_size": 2,
        "inject_size": 16,
        "wait": Wait.HAS_NO_DESCRIPTOR,
    },
}


class Card:
    """From now on, `ofi` finds this and no other provider. The `profile` may be changed while it runs."""

    def __init__(self, name, **changes):
        choice.LIBRARY = os.environ["LIMITED_LIBRARY"]
        self._library = ctypes.CDLL(choice.LIBRARY)
        self.profile = Profile.in_dll(self._library, "limited_profile")
        self.state = State.in_dll(self._library, "limited_state")
        settings = USUAL | PROFILES[name] | changes | {"grants": _map_grants(), "most_grants": MOST_GRANTS}
        _keep_for_good(settings)
        for field, value in settings.items():
            setattr(self.profile, field, value)
        domains = settings["domains"].decode().split(",")
        rdma_devices.usable = lambda: sorted({domain.partition("-")[0] for domain in domains})
        pinning.pinned_bytes = lambda: self.state.registered_bytes
        # The stand-in locks nothing, and the size of the cache should not depend on this machine's `ulimit -l`.
        self.memlock = 1 << 30
        pinning.resource = SimpleNamespace(RLIMIT_MEMLOCK=None, getrlimit=lambda _: (self.memlock, self.memlock))

    def is_registered(self, address):
        return bool(self._library.limited_is_registered(ctypes.c_void_p(address)))

    def last_message(self):
        return bytes(self.state.last_message[: self.state.last_size])

    def forge(self, message):
        self._library.limited_forge(message, ctypes.c_size_t(len(message)))


def _keep_for_good(thing):
    """The library points into it, and the agent outlives the interpreter."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


def _map_grants():
    with open(os.environ["LIMITED_GRANTS"], "ab+") as file:
        file.truncate(MOST_GRANTS * GRANT_BYTES)
        mapping = mmap.mmap(file.fileno(), 0)
    _keep_for_good(mapping)
    return ctypes.addressof(ctypes.c_char.from_buffer(mapping))
