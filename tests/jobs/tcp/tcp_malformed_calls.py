"""Rank 0 proves the secret, and sends rank 1's hash table requests that are valid or nearly so."""

import errno
import random
import socket
import struct

from support import network
from support.reporting import finish
from support.requests import APPLY, FETCH, NO_OP, exposed_keys, request
from support.windows import WORLD

from osc_rdma import GlobalDict

TABLE_CALL, REPLACE, U8, VERBS, CLEAR = 1, 12, 9, 10, 7


def doubtful(chance):
    """An order, and records with few hashes. Their heads are sometimes wrong."""
    verb = chance.choice([verb for verb in range(-1, VERBS + 1) if verb != CLEAR])
    data = struct.pack("iBBBxq", verb, chance.choice([0, 2, 10, 14, 255]), chance.choice([0, 4, 4, 19, 255]), 0, 1)
    for _ in range(chance.randrange(4)):
        key, value = chance.choice([0, 1, 8]), chance.choice([0, 8, 8, 8, 13])
        wrong = [chance.choice([0] * 12 + [8, 128, 1 << 31, 0xFFFFFF00]) for _ in range(2)]
        data += struct.pack("QII", chance.randrange(3), key << 4 ^ wrong[0], value ^ wrong[1])
        data += bytes((key + 7 & -8) + (value + 7 & -8))
    return data[: chance.choice([8, -8, None, None, None, None])]


def error_of(connection, key, data):
    connection.sendall(request(APPLY, key, 0, len(data), operator=(REPLACE, U8, TABLE_CALL)) + data)
    connection.sendall(request(APPLY, key, 0, 4096, FETCH, operator=(NO_OP, U8, TABLE_CALL)))
    _, size = struct.unpack("qq", connection.recv(16, socket.MSG_WAITALL))
    whole, error = struct.unpack_from("qq", connection.recv(size, socket.MSG_WAITALL))
    assert whole == size
    return error


with GlobalDict(WORLD) as d:
    [key] = WORLD.bcast(exposed_keys(), 1)
    if WORLD.rank == 0:
        chance = random.Random(1)
        with network.proven_call(network.contacts()[1]) as connection:
            connection.settimeout(None)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            assert {error_of(connection, key, doubtful(chance)) for _ in range(2000)} == {0, errno.EINVAL}
        d.clear()
        d.update(squares := {number: number**2 for number in range(100)})
        assert d == squares
finish()
