"""A card breaks, loses or reorders messages, or gets forged ones. A window with a lost rank can't be freed."""

import os
import random
import signal
import struct
import time
from typing import NamedTuple

import numpy as np
from mpi4py import MPI
from support import network
from support.limited import Card, Fault, Wait
from support.ofi import counted, hosts_with_cards, port
from support.reporting import abort, report
from support.scenarios import play
from support.windows import WORLD, expose, fails_with, locked

from osc_rdma import Win
from osc_rdma._system.errors import PEER_LOST
from osc_rdma._team.team import Team

ONE = np.ones(1, "i8")
HELLO, DATA = 0, 2
KINDS, WINDOW = 12, 1 << 19
PROOF, IDENTITY, GREETING = 16, 8, 152  # bytes
HEAD = struct.Struct("IIQqqq")


class Message(NamedTuple):
    kind: int
    channel: int
    token: int
    position: int
    taken: int
    value: int
    body: bytes

    def but(self, **changes):
        *head, body = self._replace(**changes)
        return HEAD.pack(*head) + body


def next_accumulate(card, win, rank):
    """Add one there, and return the message that would do so again."""
    win.Fetch_and_op(ONE, np.zeros(1, "i8"), rank)
    win.Flush(rank)
    sent = card.last_message()
    message = Message(*HEAD.unpack_from(sent), sent[HEAD.size :])
    if message.kind != DATA or len(message.body) <= 8:
        return next_accumulate(card, win, rank)
    return message._replace(position=message.position + len(message.body))


def await_rank(rank):
    """Leaves the processor to the others."""
    while not WORLD.iprobe(rank):
        time.sleep(0.005)
    return WORLD.recv(source=rank)


def unproven():
    card, chance = hosts_with_cards("verbs"), random.Random(1)
    with expose("create", np.zeros(1, "i8")) as w, w.epoch(), counted() as work:
        if w.rank == 0:
            valid, before, after = next_accumulate(card, w.win, 1), np.zeros(1, "i8"), np.zeros(1, "i8")
            w.win.Get(before, 1)
            w.win.Flush(1)
            for _ in range(100):
                card.forge(chance.randbytes(chance.choice([1, HEAD.size, 200, 1 << 16])))
                card.forge(valid.but()[: chance.randrange(HEAD.size)])
                card.forge(valid.but(token=valid.token ^ 1 << chance.randrange(64), kind=chance.randrange(KINDS)))
                card.forge(valid.but(channel=valid.channel ^ 1 << chance.randrange(32)))
                greeting = (chance.randbytes(PROOF + IDENTITY) + port().name).ljust(GREETING, b"\0")
                card.forge(valid.but(kind=HELLO, token=chance.getrandbits(64), body=greeting))
            w.win.Fetch_and_op(ONE, after, 1)
            w.win.Flush(1)
            assert after == before
        WORLD.Barrier()
    assert work["sends"] < 20, "a forged greeting was welcomed"


def malformed():
    """Rank 0 knows the tokens, and sends each of the others a different message that can't be right."""
    card, local = hosts_with_cards("verbs"), np.zeros(1, "i8")
    win = Win.Create(local, comm=WORLD)
    mistakes = [{"position": 0}, {"position": 2 * WINDOW}, {"taken": 1 << 40}, {"kind": KINDS}]
    if WORLD.rank == 0:
        for rank, mistake in enumerate(mistakes, 1):
            win.Lock(rank, MPI.LOCK_SHARED)
            valid, before = next_accumulate(card, win, rank), np.zeros(1, "i8")
            win.Get(before, rank)
            win.Flush(rank)
            card.forge(valid.but(**mistake))
            with fails_with(PEER_LOST, f"rank {rank}"):
                next_accumulate(card, win, rank)
            WORLD.send(before, rank)
    else:
        assert await_rank(0) == local


def broken():
    """Rank 0's link breaks under a write to rank 1, a read from rank 2 and a message to rank 3."""
    card = hosts_with_cards("verbs")
    win = Win.Create(np.zeros(1, "i8"), comm=WORLD)
    if WORLD.rank == 0:
        for rank in (1, 2, 3):
            win.Lock(rank, MPI.LOCK_SHARED)
        card.profile.fault = Fault.BROKEN
        for rank, operation in enumerate((win.Put, win.Get, win.Accumulate), 1):
            for _ in range(2):
                with fails_with(PEER_LOST, f"rank {rank}"):
                    operation(ONE.copy(), rank)
                    win.Flush(rank)
            WORLD.send(None, rank)
    else:
        await_rank(0)


def lost_message():
    card, local = hosts_with_cards("verbs"), np.zeros(1, "i8")
    win = Win.Create(local, comm=WORLD)
    if WORLD.rank == 0:
        win.Lock(1, MPI.LOCK_SHARED)
        card.profile.fault = Fault.LOSES_A_MESSAGE
        with fails_with(PEER_LOST, "rank 1"):
            win.Accumulate(ONE, 1)
            win.Flush(1)
        WORLD.send(None, 1)
    else:
        await_rank(0)
        assert local[0] == 0


def late_message():
    """Hundreds of small messages overtake one, as they may while a card repeats a packet."""
    card, count = hosts_with_cards("cxi"), 300
    with expose("create", np.zeros(2, "i8")) as w:
        w.win.Set_num_notify(1)
        if w.rank == 0:
            with locked(w.win, 1):
                w.win.Accumulate(ONE, 1)
                w.win.Flush(1)
                card.profile.fault, before = Fault.DELAYS_A_MESSAGE, card.state.overtaken
                for value in range(count):
                    w.win.Accumulate(np.full(1, value), 1, 0, MPI.REPLACE)
                    w.win.Put_notify(ONE, 1, w.at(1, 1))  # which sends the batch at once
                network.wait_until(lambda: card.state.overtaken - before > count // 2)
                card.profile.fault = Fault.SOUND
        assert w.settled()[0] == w.rank * (count - 1)


def death():
    hosts_with_cards("verbs")
    win = Win.Create(np.zeros(1, "i8"), comm=WORLD)
    if WORLD.rank == 1:
        WORLD.recv(source=0)
        os.kill(os.getpid(), signal.SIGKILL)
    win.Lock(1, MPI.LOCK_SHARED)
    WORLD.ssend(None, 1)
    with fails_with(PEER_LOST, "rank 1"):
        while True:
            win.Put(ONE, 1)
            win.Flush(1)
    report("rank 1 was named")
    abort()


def unknown_holder():
    """Rank 0 waits for a lock on the second host, whose holder on the third has died without ever meeting rank 0."""
    network.pretend_hosts(2)
    Card("verbs")
    win, target, holder = Win.Create(np.zeros(1, "i8"), comm=WORLD), 2, 5

    def take_lock():
        win.Lock(target)
        win.Fetch_and_op(ONE, np.zeros(1, "i8"), target)
        win.Flush(target)

    if WORLD.rank == holder:
        take_lock()
        WORLD.ssend(None, 0)
        os.kill(os.getpid(), signal.SIGKILL)
    while WORLD.rank:
        signal.pause()
    await_rank(holder)
    with fails_with(PEER_LOST, f"rank {holder}"):
        take_lock()
    assert not Team.existing(WORLD).transports.transports["ofi"]._is_connected(holder)
    report("the holder was named")
    abort()


def late_landing():
    """Rank 1's host has a second card, through which the MPI's barrier may come."""
    card = hosts_with_cards("verbs", domains=b"mlx5_0,mlx5_1" if WORLD.rank else b"mlx5_0")
    with expose("create", np.zeros(1, "i8")) as w, w.epoch():
        WORLD.Barrier()
        if w.rank == 0:
            card.profile.fault = Fault.LANDS_LATE
            w.win.Put(ONE, 1)
            w.win.Flush(1)
        WORLD.Barrier()
        arrived = w.local[0]
        WORLD.Barrier()
    assert arrived == w.rank


def backoff():
    """efa has a descriptor only without its shared memory, and that doesn't tell when a refused packet is due again."""
    card = hosts_with_cards("efa", wait=Wait.WAITS_WITHOUT_SHM)
    with expose("create", np.zeros(1, "i8")):
        assert card.state.has_descriptor
        polls = card.state.polls
        network.wait_until(lambda: card.state.polls > polls + 200)


def idle(wait):
    hosts_with_cards("cxi", wait=Wait[wait])
    with expose("create", np.zeros(1, "i8")) as w:
        with locked(w.win, w.right):
            w.win.Accumulate(ONE, w.right)
        assert w.settled()[0] == 1
        before = time.process_time()
        time.sleep(0.5)
        assert time.process_time() - before < 0.15


play(unproven, malformed, broken, lost_message, late_message, death, unknown_holder, late_landing, backoff, idle)
