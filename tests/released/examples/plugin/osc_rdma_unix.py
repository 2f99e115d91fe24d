"""A complete transport for osc_rdma: Unix sockets between the ranks of one host, served by threads."""

import contextlib
import ctypes
import itertools
import os
import socket
import struct
import threading
from collections.abc import Sequence

from mpi4py import MPI

import osc_rdma

PUT, GET, ADD, SWAP, FLUSH = range(5)
REQUEST = struct.Struct("6q")  # kind, key, address, size, value, expected
WORD, CREDENTIALS = struct.Struct("q"), struct.Struct("iII")


def memory(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_ubyte * size).from_address(address)).cast("B")


def receive(link: socket.socket, buffer: memoryview) -> memoryview:
    filled = 0
    while filled < len(buffer):
        if not (count := link.recv_into(buffer[filled:])):
            raise ConnectionResetError("the peer has closed the connection")
        filled += count
    return buffer


class Unix(osc_rdma.Transport):
    name = "unix"
    priority = 20

    @classmethod
    def unreachable(cls, hosts: Sequence[str]) -> str | None:
        return "Unix sockets reach one host only" if len(set(hosts)) > 1 else None

    def __init__(self, comm: MPI.Intracomm) -> None:
        self.links: dict[int, socket.socket] = {}
        self.regions: dict[int, range] = {}
        self.keys, self.atomic = itertools.count(1), threading.Lock()
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.bind("")  # Linux picks an unused abstract name, which leaves no file behind
        self.listener.listen(socket.SOMAXCONN)
        self.pids, self.names = zip(*comm.allgather((os.getpid(), self.listener.getsockname())), strict=True)
        threading.Thread(target=self.accept, daemon=True).start()

    def connect(self, rank: int) -> None:
        self.links[rank] = socket.socket(socket.AF_UNIX)
        self.links[rank].connect(self.names[rank])

    def register(self, address: int, size: int) -> int:
        key = next(self.keys)
        self.regions[key] = range(address, address + size)
        return key

    def deregister(self, key: int) -> None:
        del self.regions[key]

    def put(self, rank: int, source: memoryview, address: int, key: int) -> None:
        self.links[rank].sendall(REQUEST.pack(PUT, key, address, len(source), 0, 0))
        self.links[rank].sendall(source)

    def get(self, rank: int, result: memoryview, address: int, key: int) -> None:
        self.links[rank].sendall(REQUEST.pack(GET, key, address, len(result), 0, 0))
        receive(self.links[rank], result)

    def fetch_add(self, rank: int, address: int, key: int, value: int) -> int:
        return self.ask(rank, REQUEST.pack(ADD, key, address, WORD.size, value, 0))

    def compare_swap(self, rank: int, address: int, key: int, expected: int, value: int) -> int:
        return self.ask(rank, REQUEST.pack(SWAP, key, address, WORD.size, value, expected))

    def flush(self, rank: int) -> None:
        self.ask(rank, REQUEST.pack(FLUSH, 0, 0, 0, 0, 0))  # the answer comes after all earlier puts

    def close(self) -> None:
        self.listener.shutdown(socket.SHUT_RDWR)  # ends `accept`; each `serve` ends when its origin closes
        for link in self.links.values():
            link.close()

    def ask(self, rank: int, request: bytes) -> int:
        self.links[rank].sendall(request)
        return int(WORD.unpack(receive(self.links[rank], memoryview(bytearray(WORD.size))))[0])

    def accept(self) -> None:
        with self.listener, contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self.serve, args=self.listener.accept()[:1], daemon=True).start()

    def serve(self, link: socket.socket) -> None:
        """Hang up on a stranger (anyone may connect to an abstract socket), and on an access that no key opens."""
        with link, contextlib.suppress(ConnectionError):
            pid, uid, _ = CREDENTIALS.unpack(link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size))
            request = memoryview(bytearray(REQUEST.size))
            while pid in self.pids and uid == os.geteuid():
                kind, key, address, size, value, expected = REQUEST.unpack(receive(link, request))
                region = self.regions.get(key, range(0))
                if kind == FLUSH:
                    link.sendall(WORD.pack(0))
                elif address not in region or not 0 < size <= region.stop - address:
                    return
                elif kind == PUT:
                    receive(link, memory(address, size))
                elif kind == GET:
                    link.sendall(memory(address, size))
                else:
                    with self.atomic:
                        word = ctypes.c_int64.from_address(address)
                        old = word.value
                        if kind == ADD or old == expected:
                            word.value = old + value if kind == ADD else value  # ctypes wraps around
                    link.sendall(WORD.pack(old))
