"""What a worker and its parent's relay say to each other, over a Unix socket.

The worker sends the key's secret, and then requests, each after the answer to the last.
"""

from __future__ import annotations

import socket
import struct
from typing import NamedTuple

SECRET_BYTES = 16

# A request opens with its kind and two numbers.
REQUEST = struct.Struct("qqq")
MAP = 1  # an owner's rank. The answer has the offset and size of its memory in the file that comes along; or zeros.
FETCH = 2  # the sizes of the orders that follow, and of the bytes that follow the answer.

# An answer opens with the length of the error message that follows it, or 0; and two numbers.
ANSWER = struct.Struct("qqq")


class Key(NamedTuple):
    """All that a process of the rank's host and user needs to read the data."""

    address: bytes
    secret: bytes
    rank: int


def new_socket() -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.setblocking(True)  # the program may have set a default timeout
    return connection


def send(connection: socket.socket, *parts: bytes | bytearray) -> None:
    for part in parts:
        connection.sendall(part, socket.MSG_NOSIGNAL)


def receive(connection: socket.socket, room: bytearray) -> bytearray:
    """Fill `room`, and return it."""
    rest = memoryview(room)
    while rest:
        if not (count := connection.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise ConnectionResetError
        rest = rest[count:]
    return room
