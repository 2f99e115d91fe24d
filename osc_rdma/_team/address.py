"""How a neighbour, a process of the same host, is found: its files are opened, and its end is noticed.

Neither needs a process id or /proc, which containers hide or give other meanings. /proc is only the quicker way, and
the one that works while the neighbour is stopped.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import socket
import struct
from array import array
from typing import NamedTuple

from osc_rdma._memory import segments
from osc_rdma._system import descriptor_server, limits, processors
from osc_rdma._system.errors import is_shortage

_SECRET = os.urandom(16)
_ABSTRACT, _VISIBLE = b"\0", b"/dev/shm/"  # an abstract socket is seen only within its network namespace


class Address(NamedTuple):
    """It travels through MPI only, and only within a host."""

    nonce: int  # names the process
    nonce_address: int
    heap_descriptor: int
    heap_inode: int
    secret: bytes  # empty if the process may not have a socket
    pid: int
    pid_namespace: int
    network_namespace: int
    cgroup: int
    cpus: int  # a mask

    def open(self, descriptor: int, inode: int) -> int:
        """A descriptor here, for reading and writing, of one of the neighbour's files."""
        try:
            return _open_through_proc(f"/proc/{self.pid}/fd/{descriptor}", inode)
        except OSError as error:
            if is_shortage(error) or not self.secret:
                raise
        return self._borrow(descriptor, inode)

    def has_ended(self) -> bool:
        if not self.secret:
            return False
        try:
            self._connect().close()
        except OSError as error:  # any other says nothing: we may lack a descriptor, or the right to look
            return isinstance(error, ConnectionRefusedError)
        return False

    def socket_name(self) -> bytes:
        prefix = _ABSTRACT if self.network_namespace == _identity().network_namespace else _VISIBLE
        return _socket_name(prefix, self.nonce)

    def _connect(self) -> socket.socket:
        with contextlib.ExitStack() as undo:
            connection = undo.enter_context(_blocking(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)))
            connection.connect(self.socket_name())
            undo.pop_all()
        return connection

    def _borrow(self, descriptor: int, inode: int) -> int:
        ours, theirs = map(_blocking, socket.socketpair())
        with ours:
            with theirs, self._connect() as connection:
                socket.send_fds(connection, [self.secret + struct.pack("qq", descriptor, inode)], [theirs.fileno()])
            answer, rights, _, _ = ours.recvmsg(1, socket.CMSG_LEN(4), socket.MSG_CMSG_CLOEXEC)
        if not answer:
            raise ProcessLookupError("it has ended, has closed the file, or has no descriptor left to answer with")
        if not rights:
            raise limits.refusal(errno.EMFILE, "take a neighbour's descriptor")
        return _checked(array("i", rights[0][2])[0], inode)


def own() -> Address:
    cpus = sum(1 << cpu for cpu in processors.allowed())
    return _identity()._replace(cpus=cpus)


@functools.cache
def listen_visibly() -> None:
    """For neighbours in other network namespaces."""
    _listen(_socket_name(_VISIBLE, _identity().nonce))


def namespace(kind: str) -> int:
    return os.stat(f"/proc/self/ns/{kind}").st_ino


@functools.cache
def _identity() -> Address:
    heap, namespaces = segments.identity(), (namespace("pid"), namespace("net"))
    secret = _SECRET if _listen(_socket_name(_ABSTRACT, heap[0])) else b""
    return Address(*heap, secret, os.getpid(), *namespaces, cgroup=limits.tightest()[1], cpus=0)


def _socket_name(prefix: bytes, nonce: int) -> bytes:
    return prefix + b"osc_rdma-%016x" % (nonce % (1 << 64))


def _blocking(connection: socket.socket) -> socket.socket:
    """The program may have set a default timeout."""
    connection.setblocking(True)
    return connection


def _listen(name: bytes) -> bool:
    """False if a policy forbids it."""
    try:
        with _blocking(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)) as listener:
            listener.bind(name)
            descriptor_server.serve(listener.fileno(), _SECRET, name)
            listener.detach()
    except OSError as error:
        if is_shortage(error):
            raise
        return False
    return True


def _open_through_proc(path: str, inode: int) -> int:
    # The process id may be another namespace's, and opening just any file of a stranger's could disturb it.
    if os.stat(path).st_ino != inode or not os.readlink(path).startswith(("/memfd:osc_rdma", "pipe:")):
        raise ProcessLookupError(f"{path} is not the neighbour's file")
    return _checked(os.open(path, os.O_RDWR | os.O_NONBLOCK | os.O_CLOEXEC), inode)


def _checked(fd: int, inode: int) -> int:
    if os.fstat(fd).st_ino != inode:
        os.close(fd)
        raise ProcessLookupError("the neighbour has closed the file")
    return fd
