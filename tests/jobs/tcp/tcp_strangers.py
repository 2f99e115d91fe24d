"""Rank 0 calls rank 1's port as a stranger would, while the two go on using a window."""

import contextlib
import os
import resource
import select
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from mpi4py import MPI
from support import network
from support.network import BLOCK
from support.requests import ACKNOWLEDGE, PUT, exposed_keys, request
from support.scenarios import play
from support.windows import WORLD, expose, fails_with, locked

from osc_rdma._system.errors import PEER_LOST


@contextlib.contextmanager
def undisturbed():
    """Yield a function for rank 0 that uses the window, over connections that are opened only then."""
    ones, uses = np.ones(1 << 13, "i8"), []

    def use():
        with locked(w.win, 1):
            w.win.Accumulate(ones, 1)
        uses.append(1)

    with expose("create", 0 * ones) as w:
        yield use
        count = WORLD.bcast(len(uses))
        assert count
        assert (w.settled() == count * w.rank).all()


def assert_dropped(connection, data):
    with connection:
        with contextlib.suppress(ConnectionError):
            connection.sendall(data)
        assert network.read(connection) == b""


def unproven():
    """Each bad answer is followed by a put that would be served if the answer were good."""
    with undisturbed() as use:
        put = request(PUT, WORLD.bcast(exposed_keys()[0], 1), 0, 8, ACKNOWLEDGE)
        if WORLD.rank == 0:
            own, contact = network.contacts()
            with network.call(contact) as connection:
                good, proof = network.answer_challenge(connection, contact.secret)
                connection.sendall(good + put + bytes(8))
                assert network.read(connection, BLOCK) == proof
                assert len(network.read(connection, 16)) == 16
            for spoil in (
                lambda connection: network.answer_challenge(connection, own.secret)[0],
                lambda connection: flipped(network.answer_challenge(connection, contact.secret)[0], BLOCK),
                lambda connection: flipped(network.answer_challenge(connection, contact.secret)[0], -1),
                lambda connection: network.read(connection, BLOCK) and good,  # a replay
                lambda connection: network.read(connection, BLOCK) * 2,
                lambda connection: network.read(connection, BLOCK) and b"",
                lambda connection: network.read(connection, BLOCK) and os.urandom(1 << 20),
            ):
                connection = network.call(contact)
                assert_dropped(connection, spoil(connection) + put + b"\xff" * 8)
            use()


def flipped(data, index):
    changed = bytearray(data)
    changed[index] ^= 1
    return bytes(changed)


def silent():
    count = 800
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with undisturbed() as use:
        if WORLD.rank == 0:
            callers = [network.call(network.contacts()[1]) for _ in range(count)]
            callers[-1].send(b"half an answer")
            assert all(len(network.read(caller, BLOCK)) == BLOCK for caller in callers)
            use()
            hung_up = select.poll()
            for caller in callers:
                hung_up.register(caller, select.POLLIN)
            assert len(hung_up.poll(0)) > count // 2
            assert all(network.read(caller) == b"" for caller in callers)
        WORLD.Barrier()
        assert network.accepted() == 2 * WORLD.rank


def crowd():
    """In a crowd of callers, the origin's own calls may be among those that the target drops."""
    with undisturbed() as use:
        if WORLD.rank == 0:
            network.tap(1, hang_ups=6)
            use()


def eavesdropper():
    with undisturbed() as use:
        if WORLD.rank == 0:
            wires = network.tap(1)
            use()
            heard = b"".join(wire.sent + wire.answered for wire in wires)
            assert np.ones(8, "i8").tobytes() in heard
            for contact in network.contacts():
                assert contact.secret[:8] not in heard
                assert contact.secret[8:] not in heard


def impostor():
    """What answers in rank 1's place doesn't know the secret, and gets no request."""
    with expose("create", np.zeros(1)) as w:
        if w.rank == 0:
            with socket.create_server((network.LOOPBACK, 0)) as listener, ThreadPoolExecutor() as pool:
                network.redirect(1, listener.getsockname()[1])
                heard = pool.submit(pretend, listener)
                with fails_with(PEER_LOST, "rank 1 .* does not know the secret"):
                    w.win.Lock(1, MPI.LOCK_SHARED)
                assert len(heard.result()) == 2 * BLOCK


def pretend(listener):
    with listener.accept()[0] as connection:
        connection.sendall(os.urandom(2 * BLOCK))
        return network.read(connection)


play(unproven, silent, crowd, eavesdropper, impostor)
