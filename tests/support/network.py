"""Looks at, and interferes with, this job's own `tcp` connections. Whatever connects here does so on loopback."""

import contextlib
import os
import select
import socket
import struct
import threading
import time
from pathlib import Path

from osc_rdma._team.team import Team
from osc_rdma._transports.messages.authentication import proofs
from support.windows import WORLD

LOOPBACK = "127.0.0.1"
BLOCK = 16  # bytes of a challenge, a nonce or a proof
PATIENCE = 20  # seconds, for what should take a moment


def pretend_hosts(ranks_per_host):
    """Before the first window: make ranks believe that they are on several hosts, joined by loopback."""
    socket.gethostname = lambda: f"pretended{WORLD.rank // ranks_per_host}"
    os.environ["OSC_RDMA_TCP_INTERFACE"] = "lo"


def _tcp():
    return Team.existing(WORLD).transports.transports["tcp"]


def contacts():
    """Each rank's port and secret, once a window uses `tcp`."""
    return [_tcp().contact(rank) for rank in range(WORLD.size)]


def redirect(rank, port):
    """From now on this process dials that port of loopback in place of the rank's."""
    _tcp()._rows[3 * rank] = port


def wait_until(condition):
    """Without a call of MPI or of a window."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)


def _each_socket():
    for entry in Path("/proc/self/fd").iterdir():
        try:
            if not os.readlink(entry).startswith("socket:"):
                continue
            found = socket.socket(fileno=int(entry.name))
        except OSError:
            continue
        try:
            if found.family in (socket.AF_INET, socket.AF_INET6) and found.type == socket.SOCK_STREAM:
                yield found
        finally:
            found.detach()


def _listens(found):
    return found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)


def listeners():
    """The addresses and ports on which this process listens, MPI's included."""
    return {found.getsockname()[:2] for found in _each_socket() if _listens(found)}


def _dialed(rank):
    port = contacts()[rank].port
    for found in _each_socket():
        with contextlib.suppress(OSError):  # not connected
            if found.getpeername()[1] == port:
                yield found


def dialed(rank):
    """The address at the far end of each connection that this process has opened to that rank."""
    return [found.getpeername()[0] for found in _dialed(rank)]


def accepted():
    """How many connections to its own port this process holds."""
    port, count = contacts()[WORLD.rank].port, 0
    for found in _each_socket():
        with contextlib.suppress(OSError):  # the agent has just closed it
            count += not _listens(found) and found.getsockname()[1] == port
    return count


def segments(rank):
    """How many segments with data have come from that rank and gone to it, on connections of this process."""
    infos = [found.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 160) for found in _dialed(rank)]
    return [sum(counts) for counts in zip(*(struct.unpack("152xII", info) for info in infos), strict=True)]


def call(contact):
    return socket.create_connection((LOOPBACK, contact.port), PATIENCE)


def read(connection, size=None):
    """That many bytes, or all of them; fewer if the other end hangs up."""
    data = b""
    with contextlib.suppress(ConnectionResetError):
        while len(data) != size and (more := connection.recv(size - len(data) if size else 65536)):
            data += more
    return data


def answer_challenge(connection, secret):
    """Return the answer to send, and the proof that the target owes for it."""
    nonce = os.urandom(BLOCK)
    ours, theirs = proofs(secret, read(connection, BLOCK), nonce)
    return nonce + ours, theirs


def proven_call(contact):
    connection = call(contact)
    answer, proof = answer_challenge(connection, contact.secret)
    connection.sendall(answer)
    assert read(connection, BLOCK) == proof
    return connection


def reset(connection):
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()


class Wire:
    """A relayed connection. It passes `allowance` bytes to the target, and then stalls or, if `brittle`, breaks."""

    def __init__(self, origin, target):
        self.allowance, self.brittle = float("inf"), False
        self.sent, self.answered = bytearray(), bytearray()
        threading.Thread(target=self._carry, args=(origin, target), daemon=True).start()

    def pass_only(self, size, then_break=False):
        self.allowance, self.brittle = len(self.sent) + size, then_break

    def resume(self):
        self.allowance = float("inf")

    def _room(self):
        return min(self.allowance - len(self.sent), 65536)

    def _carry(self, origin, target):
        with contextlib.suppress(OSError, EOFError):
            while self._room() or not self.brittle:
                ready, _, _ = select.select([target, origin] if self._room() else [target], [], [], 0.005)
                if target in ready:
                    self._forward(target, origin, 65536, self.answered)
                if origin in ready and self._room():
                    self._forward(origin, target, self._room(), self.sent)
        reset(origin)
        reset(target)

    @staticmethod
    def _forward(source, destination, size, log):
        if not (data := source.recv(size)):
            raise EOFError
        log += data
        destination.sendall(data)


def tap(rank, hang_ups=0):
    """Relay this process's future connections to that rank. Return a list that gets a `Wire` for each, in order."""
    wires, contact, listener = [], contacts()[rank], socket.create_server((LOOPBACK, 0))
    redirect(rank, listener.getsockname()[1])

    def relay():
        for _ in range(hang_ups):
            listener.accept()[0].close()
        while True:
            ends = listener.accept()[0], call(contact)
            for end in ends:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            wires.append(Wire(*ends))

    threading.Thread(target=relay, daemon=True).start()
    return wires
