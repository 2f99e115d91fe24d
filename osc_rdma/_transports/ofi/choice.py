"""Choose the provider and the device of this process, and open it."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import os
import re
from collections import Counter
from collections.abc import Iterator

from mpi4py import MPI

from osc_rdma._system import rdma_devices, settings
from osc_rdma._team.team import Team
from osc_rdma._transports.ofi import hooks, library, pinning
from osc_rdma._transports.ofi.fabric import Port
from osc_rdma._transports.ofi.library import Offer

LIBRARY = "libfabric.so.1"
SECRET = os.urandom(16)  # that origins must know
_FOR_CARDS = ("cxi", "efa", "opx", "psm2", "verbs")  # best first: the cards of the others have a verbs interface too
_IN_SOFTWARE = ("tcp", "net", "sockets")
_WITH_FEW_CONTEXTS = ("cxi", "opx", "psm2")
_SEND_BUFFERS, _QUEUE_PAIR = 17 << 20, 128 << 10  # bytes that verbs locks at its first send, and for each peer
_LINUX = [int(number) for number in re.findall(r"\d+", os.uname().release)[:2]]
_COPIES_PINNED_PAGES = _LINUX >= [5, 12]  # a fork leaves registered pages with the parent

_ports: dict[bool, Port] = {}  # by whether other hosts can reach it
_teams: Counter[Port] = Counter()  # that use a port, or are trying to; one that has none left is closed
_load = functools.cache(library.load)


def port_for(team: Team) -> Port:
    """Raises OSError. The agent must be running. Unless the team goes on to use the port, `give_back` must follow."""
    if team.spans_hosts not in _ports:
        with _environment(team):
            offer = _choose(team)
        # Our own settings don't count for this: the MPI may have started the provider without them.
        is_fork_safe = _is_fork_safe(offer)
        try:
            with _environment(team):
                hooks.refuse_to_replace_hook(offer)
                port = _ports[team.spans_hosts] = _open(team, offer, is_fork_safe)
                hooks.keep_providers_loaded()
        except OSError as error:
            if error.errno in (None, errno.ENOMEM) or offer.provider not in _WITH_FEW_CONTEXTS:
                raise
            # A card that has no context left is said to be missing, or busy.
            need = f"each of this host's {len(team.neighbours)} ranks needs a context of the card beside the MPI's"
            raise OSError(error.errno, f"{error.strerror}; {need}, and there may be too few") from None
        if _core(offer.provider) == "verbs":  # a connection that can't lock its queues looks like a dead peer
            pinning.leave_room(port, _SEND_BUFFERS + _QUEUE_PAIR * _job_size(team))
    elif not _teams[port := _ports[team.spans_hosts]]:
        raise OSError("it has failed for an earlier communicator")
    _teams[port] += 1
    return port


def give_back(port: Port) -> None:
    """The MPI may need the card's contexts and the locked memory that a port holds."""
    _teams[port] -= 1
    if not _teams[port]:
        port.close()


def describe(port: Port) -> str:
    return f"provider {port.offer.provider} on {port.offer.device}, from {_load(LIBRARY)}"


def may_be_overtaken(port: Port) -> bool:
    """Whether a signal from elsewhere can reach this process before the data of a write that has completed.

    verbs completes a write once the target's card has it, whatever it is asked. Only that card keeps to the order.
    """
    return _core(port.offer.provider) == "verbs" and len(rdma_devices.usable()) > 1


def _job_size(team: Team) -> int:
    """The port will serve later teams too."""
    return max(team.size, MPI.COMM_WORLD.size if MPI.Is_initialized() else 0)


def _open(team: Team, offer: Offer, is_fork_safe: bool) -> Port:
    is_software = _core(offer.provider) in _IN_SOFTWARE
    identity, pins_private = team.nonces[team.rank], is_software or is_fork_safe
    open_port = functools.partial(Port, offer, identity, SECRET, settings.timeout(), is_software, pins_private)
    try:
        return open_port()
    except OSError as error:
        may_be_small = error.errno == errno.EINVAL and offer.provider.endswith("ofi_rxm")
        if may_be_small and (port := offer.with_shorter_queues(open_port)):
            return port
        raise


def _core(provider: str) -> str:
    """`verbs`, of `verbs;ofi_rxm`."""
    return provider.partition(";")[0]


def _choose(team: Team) -> Offer:
    loaded, asked, devices = _load(LIBRARY), settings.ofi_provider(), settings.ofi_devices()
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
            found = [name for name in by_device if name in devices or _card(name) in devices]
        elif is_software:
            found = sorted(by_device, key="lo".__eq__)[:1]
        else:
            found = _best([name for name in by_device if _card(name) in rdma_devices.usable()] or list(by_device))
        if found:
            return by_device[found[team.neighbours.index(team.rank) % len(found)]]
    on = f" on {', '.join(devices or rdma_devices.usable())}" if devices or has_card else ""
    raise OSError(f"{loaded} has no provider {' or '.join(providers)}{on}")


def _can_serve(offer: Offer) -> bool:
    if "ofi_rxd" in offer.provider:  # it makes RDMA of datagrams, with the target's processor
        return False
    if offer.device.endswith("-xrc"):  # a card's second listing, which can't connect to a first
        return False
    # This one is listed before `efa`. Its sends are limited to a packet, whatever it states as its largest message,
    # and a target must know an origin's address before the origin's first write.
    return offer.fabric != "efa-direct"


def _card(domain: str) -> str:
    """EFA calls its domain `DEVICE-rdm`."""
    return domain.removesuffix("-rdm")


def _best(domains: list[str]) -> list[str]:
    """A host's other cards are slower, or on another network, such as its Ethernet beside InfiniBand."""
    merits = {domain: rdma_devices.merit(_card(domain)) for domain in domains}
    return [domain for domain in domains if merits[domain] == max(merits.values())]


def _is_fork_safe(offer: Offer) -> bool:
    if _COPIES_PINNED_PAGES:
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
        # One queue of receives, which locks 68 MB at once. Otherwise rxm locks 2.1 MB at each new peer, or loses that
        # peer. It reads this whenever an endpoint is opened, so it holds even if the MPI has come first.
        "FI_OFI_RXM_USE_SRX": "1",
        "FI_UNIVERSE_SIZE": str(max(_job_size(team), 64)),  # providers size their queues by it
        "IPATH_NO_BACKTRACE": "1",  # a library that some builds load would take the program's signals
    }
    if not _COPIES_PINNED_PAGES:
        wanted |= {"RDMAV_FORK_SAFE": "1", "CXI_FORK_SAFE": "1"}
    added = {name: value for name, value in wanted.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
