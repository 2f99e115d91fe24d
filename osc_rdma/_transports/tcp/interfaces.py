"""This host's network addresses, and the order in which to try another host's."""

from __future__ import annotations

import ipaddress
import os
import socket
import struct
from collections.abc import Iterator, Sequence

Interface = ipaddress.IPv4Interface | ipaddress.IPv6Interface
_GET_ADDRESS, _NEW_ADDRESS, _ERROR, _DUMP_REQUEST = 22, 20, 2, 0x301  # from rtnetlink(7)
_ADDRESS, _LOCAL, _TENTATIVE = 1, 2, 0x40


def addresses(names: Sequence[str]) -> list[Interface]:
    """The addresses of the interfaces `names`; with no names, of all but loopback. Link-local IPv6 is left out."""
    found = [(name, each) for name, each in _all() if not (each.version == 6 and each.is_link_local)]
    return [each for name, each in found if (name in names if names else not each.is_loopback)]


def candidates(theirs: Sequence[Interface], ours: Sequence[Interface]) -> list[str]:
    """Best first: those on one of our subnets. An address that we have too, such as a bridge's, comes last."""

    def cost(address: Interface) -> tuple[bool, bool, int]:
        shared = any(address.ip == own.ip for own in ours)
        return shared, not any(address.ip in own.network for own in ours), address.version

    return [str(address.ip) for address in sorted(theirs, key=cost)]


def _all() -> Iterator[tuple[str, Interface]]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.send(struct.pack("IHHII8x", 24, _GET_ADDRESS, _DUMP_REQUEST, 1, 0))
        while True:
            for kind, message in _records(kernel.recv(65536), "IH", 16):
                if kind == _ERROR:
                    number = -struct.unpack_from("i", message)[0]
                    raise OSError(number, f"cannot list the network addresses: {os.strerror(number)}")
                if kind != _NEW_ADDRESS:
                    return
                _, prefix, flags, _, index = struct.unpack_from("BBBBI", message)
                attributes = dict(_records(message[8:], "HH", 4))
                if not flags & _TENTATIVE:
                    address = ipaddress.ip_address(attributes.get(_LOCAL) or attributes[_ADDRESS])
                    yield socket.if_indextoname(index), ipaddress.ip_interface(f"{address}/{prefix}")


def _records(data: bytes, head: str, head_size: int) -> Iterator[tuple[int, bytes]]:
    while data:
        size, kind = struct.unpack_from(head, data)
        yield kind, data[head_size:size]
        data = data[(size + 3) & -4 :]
