"""Choose the provider and the device of this process, and open it."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import os
import re
from collections.abc import Iterator

from osc_rdma._system import rdma_devices, settings
from osc_rdma._team.team import Team
from osc_rdma._transports.ofi import hooks
from osc_rdma._transports.ofi.fabric import Port
from osc_rdma._transports.ofi.library import Library, Offer
from osc_rdma._transports.ofi.small_cards import with_shorter_queues

LIBRARY = "libfabric.so.1"
_FOR_CARDS = ("cxi", "efa", "opx", "psm2", "verbs")  # best first: the cards of the others have a verbs interface too
_IN_SOFTWARE = ("tcp", "net", "sockets")
_COPIES_PINNED_PAGES = (5, 12)  # from this Linux on, a fork leaves registered pages with the parent

_ports: dict[bool, Port] = {}  # by whether other hosts can reach it


@functools.cache
def secret() -> bytes:
    return os.urandom(16)


def port_for(team: Team) -> Port:
    """Raises OSError. The agent must be running."""
    if team.spans_hosts not in _ports:
        with _environment(team):
            offer = _choose(team)
        # Our own settings don't count for this: the MPI may have started the provider without them.
        is_fork_safe = _is_fork_safe(offer)
        with _environment(team):
            hooks.refuse_to_replace_hook(offer)
            _ports[team.spans_hosts] = _open(team, offer, is_fork_safe)
            hooks.keep_providers_loaded()
    return _ports[team.spans_hosts]


def _open(team: Team, offer: Offer, is_fork_safe: bool) -> Port:
    is_software = _core(offer.provider) in _IN_SOFTWARE
    open_port = functools.partial(
        Port,
        offer,
        team.nonces[team.rank],
        secret(),
        patience=settings.timeout(),
        is_software=is_software,
        pins_private=is_software or is_fork_safe,
    )
    try:
        return open_port()
    except OSError as error:
        if error.errno == errno.EINVAL and offer.provider.endswith("ofi_rxm"):
            for core in _library().connected_offers(_core(offer.provider)):
                if core.device == offer.device:
                    return with_shorter_queues(core, open_port)
        raise


def _core(provider: str) -> str:
    """`verbs`, of `verbs;ofi_rxm`."""
    return provider.partition(";")[0]


def _choose(team: Team) -> Offer:
    library, asked, devices = _library(), settings.ofi_provider(), settings.ofi_devices()
    has_card = team.spans_hosts and rdma_devices.usable()
    providers = [asked] if asked else _FOR_CARDS if has_card else ["tcp"]
    for provider in providers:
        is_software = _core(provider) in _IN_SOFTWARE
        offers = library.offers(provider, "127.0.0.1" if is_software and not team.spans_hosts else None)
        by_device: dict[str, Offer] = {}
        for offer in filter(_can_serve, offers):
            by_device.setdefault(offer.device, offer)
        if is_software and not team.spans_hosts:
            found = list(by_device)[:1]
        elif devices:
            found = [name for name in by_device if any(_is_named(name, device) for device in devices)]
        elif is_software:
            found = sorted(by_device, key="lo".__eq__)[:1]
        else:
            cards = rdma_devices.usable()
            found = [name for name in by_device if any(_is_named(name, card) for card in cards)] or list(by_device)
        if found:
            return by_device[found[team.neighbours.index(team.rank) % len(found)]]
    on = f" on {', '.join(devices or rdma_devices.usable())}" if devices or has_card else ""
    raise OSError(f"{library} has no provider {' or '.join(providers)}{on}")


def _can_serve(offer: Offer) -> bool:
    if "ofi_rxd" in offer.provider:  # it makes RDMA of datagrams, with the target's processor
        return False
    # This one is listed before `efa`. Its sends are limited to a packet, whatever it states as its largest message,
    # and a target must know an origin's address before the origin's first write.
    return offer.fabric != "efa-direct"


def _is_named(domain: str, device: str) -> bool:
    """EFA calls its domain `DEVICE-rdm`."""
    return device in (domain, domain.removesuffix("-rdm"))


@functools.cache
def _library() -> Library:
    return Library(LIBRARY)


def _kernel() -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", os.uname().release)[:2])


def _is_fork_safe(offer: Offer) -> bool:
    if _kernel() >= _COPIES_PINNED_PAGES:
        return True
    if _core(offer.provider) == "cxi":
        return "CXI_FORK_SAFE" in os.environ
    try:
        return bool(ctypes.CDLL("libibverbs.so.1").ibv_is_fork_initialized())
    except (OSError, AttributeError):
        return False


@contextlib.contextmanager
def _environment(team: Team) -> Iterator[None]:
    """What libfabric reads when it is first used. The program's own values stand, and its children see none of ours."""
    wanted = {
        # Its cache would hook the allocator over the hooks of the MPI's, and keep keys good after their release.
        "FI_MR_CACHE_MONITOR": "disabled",
        "FI_MR_CACHE_MAX_COUNT": "0",
        # rxm locks memory for each peer that it expects.
        "FI_UNIVERSE_SIZE": str(min(max(team.size, 64), 1024)),
        "IPATH_NO_BACKTRACE": "1",  # a library that some builds load would take the program's signals
    }
    if _kernel() < _COPIES_PINNED_PAGES:
        wanted |= {"RDMAV_FORK_SAFE": "1", "CXI_FORK_SAFE": "1"}
    added = {name: value for name, value in wanted.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
