"""Rank 0 proves the secret and sends doubtful requests to rank 1's parser. The arguments are a seed and a count.

All that rank 1 exposes lies in one pool, between guard bytes that must be neither changed nor disclosed.
"""

import contextlib
import random
import select
import socket
import sys
import time

import numpy as np
from mpi4py import MPI
from support import network
from support.reporting import finish, report
from support.requests import FETCH, GET, INDEXED, PLACES, RECALLED, Exposure, Generator, exposed_keys, pattern, request
from support.windows import WORLD, locked

from osc_rdma import Win
from osc_rdma._transports.interface import Memory, Role
from osc_rdma._transports.messages import exposures

GUARD = 0xA5
PART = 1 << 18  # enough to need every accumulate lock
CREATED, WORDS = slice(PART, 2 * PART), slice(3 * PART, 3 * PART + 256)
REGIONS = [slice(4 * PART, 5 * PART), slice(5 * PART, 5 * PART + 5000), slice(5 * PART + 5064, 6 * PART - 3)]
# The host lock of WORDS is served from a second block, of which only the bell and the host lock may be touched.
HOST_LOCK_BLOCK, HOST_LOCK_OFFSET, HOST_LOCK_SIZE = 3 * PART + 4096, 128, 32
BELL = slice(HOST_LOCK_BLOCK, HOST_LOCK_BLOCK + 16)
HOST_LOCK = slice(HOST_LOCK_BLOCK + HOST_LOCK_OFFSET, HOST_LOCK_BLOCK + HOST_LOCK_OFFSET + HOST_LOCK_SIZE)
REJECTED = b"\xff" * 8


def converse(connection, data):
    """Send all, and return what comes back until the target hangs up."""
    replies, data = bytearray(), memoryview(data)
    with connection, contextlib.suppress(ConnectionError):
        while True:
            readable, writable, _ = select.select([connection], [connection] if data else [], [], network.PATIENCE)
            assert readable or writable, "the target neither answers nor hangs up"
            if writable and not (data := data[connection.send(data) :]):
                with contextlib.suppress(OSError):  # it has hung up first
                    connection.shutdown(socket.SHUT_WR)
            if readable:
                if not (more := connection.recv(1 << 18)):
                    break
                replies += more
    return replies


def send_doubtful_requests(seed, count, memories, words):
    chance = random.Random(seed)
    generator, rejections = Generator(chance, memories, words), 0
    for _ in range(0, count, 4):
        generator.reconnect()
        data = b"".join(generator.doubtful() for _ in range(4))
        connection = network.proven_call(network.contacts()[1])
        if chance.random() < 0.1:
            with contextlib.suppress(ConnectionError):
                connection.send(data[: chance.randrange(len(data) + 1)])
            network.reset(connection)
        else:
            replies = converse(connection, data)
            assert bytes([GUARD]) * 8 not in replies
            rejections += REJECTED in replies
    assert rejections


def check_remembered_blocks(key):
    """They outlive a rejection and no link, are checked each time, and are recalled only as what they are."""

    def get(offset, place, listed=(), flags=INDEXED, blocks=2):
        head = request(GET, key, offset, 8 * blocks, flags | FETCH | RECALLED * (not listed), blocks)
        return head + pattern(1, 0, place, listed)

    def outcomes(*requests):
        replies, found = converse(network.proven_call(network.contacts()[1]), b"".join(requests)), []
        while replies:
            found.append("rejected" if replies[8:16] == REJECTED else "served")
            del replies[: 48 if found[-1] == "rejected" else 32]
        return found

    first, last = get(0, 5, [0, 64]), get(0, -1, [0, 64])
    assert outcomes(get(PART, 5, [0, 64]), get(PART - 72, 5), get(PART - 71, 5), get(-1, 5)) == [
        "rejected",
        "served",
        "rejected",
        "rejected",
    ]
    assert outcomes(get(0, 5), last) == []
    for wrong in (get(0, 6), get(0, -1), get(0, 5, blocks=3), get(0, 5, flags=0), get(0, PLACES, [0, 64])):
        assert outcomes(first, wrong, last) in ([], ["served"])


def assert_agent_rests():
    before = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - before < 0.1


pool = np.full(7 * PART, GUARD, "u1")
guarded = np.ones(pool.size, bool)
for part in (CREATED, WORDS, BELL, HOST_LOCK, *REGIONS):
    pool[part], guarded[part] = 0, False
base = MPI.Get_address(pool)
created, dynamic = Win.Create(pool[CREATED], comm=WORLD), Win.Create_dynamic(comm=WORLD)
for part in REGIONS:
    dynamic.Attach(pool[part])
# Not a window's own words: any addition to those is a valid request, and may take a lock.
words = Memory(Role.CONTROL, base + WORDS.start, WORDS.stop - WORDS.start, base + WORDS.start)
words_key = exposures.register(words).key
exposures.redirect_host_lock(words_key, base + HOST_LOCK_BLOCK)
their_base, words_key, (created_key, dynamic_key) = WORLD.bcast((base, words_key, exposed_keys()), 1)

if WORLD.rank == 0:
    report("seed:", sys.argv[1])
    regions = [Exposure(dynamic_key, their_base + part.start, their_base + part.stop) for part in REGIONS]
    memories = [Exposure(created_key, 0, PART)] * 2 + regions
    words = [
        Exposure(words_key, 0, WORDS.stop - WORDS.start),
        Exposure(words_key, HOST_LOCK_OFFSET, HOST_LOCK_OFFSET + HOST_LOCK_SIZE),
    ]
    check_remembered_blocks(created_key)
    send_doubtful_requests(*map(int, sys.argv[1:]), memories, words)
    WORLD.send(None, 1)
else:
    while not WORLD.iprobe(0):
        time.sleep(0.01)
    WORLD.recv(source=0)
    network.wait_until(lambda: not network.accepted())
    assert_agent_rests()
    assert (pool[guarded] == GUARD).all(), np.flatnonzero(guarded & (pool != GUARD))
    assert all(pool[part].any() for part in (CREATED, WORDS, HOST_LOCK, *REGIONS)), "too few requests were valid"
    assert not pool[WORDS][HOST_LOCK_OFFSET:][:HOST_LOCK_SIZE].any()

WORLD.Barrier()
for win, start, part in ((created, 0, CREATED), (dynamic, their_base + REGIONS[0].start, REGIONS[0])):
    if WORLD.rank == 0:
        with locked(win, 1):
            win.Accumulate(np.full(PART, 7, "u1"), 1, start, MPI.REPLACE)
    WORLD.Barrier()
    assert WORLD.rank == 0 or (pool[part] == 7).all()
for part in REGIONS:
    dynamic.Detach(pool[part])  # would wait for ever on a transfer that was left counted as in flight
created.Free()
dynamic.Free()
finish()
