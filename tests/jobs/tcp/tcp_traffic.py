"""What travels when, on which lane, and in how much memory."""

import threading

import numpy as np
from mpi4py import MPI
from support import network
from support.process import MIB, status_bytes
from support.scenarios import play
from support.windows import WORLD, expose, locked

ONE = np.ones(1, "i8")
BULK = 8192  # elements that take the bulk lane


def open_lanes(w):
    """Return the wires of the quick lane and the bulk lane to rank 1."""
    wires = network.tap(1)
    for count in (1, BULK):
        w.win.Put(np.zeros(count, "i8"), 1)
        w.win.Flush(1)
    return wires


def flood():
    data, fetched = np.ones(1 << 17, "i8"), np.ones(1 << 17, "i8")
    with expose("create", np.zeros(2 * data.size, "i8")) as w:
        before = status_bytes("VmRSS")
        with w.epoch():
            for _ in range(100):
                w.win.Put(data.copy(), w.right, data.nbytes)
                w.win.Get(fetched, w.right, data.nbytes)
                w.win.Accumulate(data, w.right)
                for _ in range(1000):
                    w.win.Accumulate(data[:32].copy(), w.right)
            growth = status_bytes("VmRSS") - before
        assert growth < 48 * MIB, f"pending operations took {growth // MIB} MiB"
        expected = np.repeat([100_100, 100, 1], [32, data.size - 32, data.size])
        assert np.array_equal(w.settled(), expected)


def unflushed():
    with expose("create", np.zeros(4 * MIB, "i8")) as w, w.epoch():
        for value, count in enumerate((1, 1, w.local.size), 1):
            if w.rank == 0:
                w.win.Put(np.full(count, value), 1)
            else:
                network.wait_until(lambda value=value, count=count: w.local[count - 1] == value)
            WORLD.Barrier()


def round_trips():
    count, old = 1000, np.zeros(1, "i8")
    with expose("create", np.zeros(1, "i8")) as w, w.epoch():
        for operation in (lambda: w.win.Put(ONE, 1), lambda: w.win.Fetch_and_op(ONE, old, 1)) if w.rank == 0 else ():
            operation()
            w.win.Flush(1)
            before = network.segments(1)
            for _ in range(count):
                operation()
                w.win.Flush(1)
            for segments in np.subtract(network.segments(1), before):
                assert count <= segments < 1.2 * count  # now and then, the agent sends a batch just before its flush
        WORLD.Barrier()


def overtaking():
    old = np.zeros(1, "i8")
    with expose("create", np.full(1 + MIB, 7)) as w, expose("create", np.full(1, 8)) as other:
        if w.rank == 0:
            w.win.Lock(1, MPI.LOCK_SHARED, MPI.MODE_NOCHECK)
            _, bulk = open_lanes(w)
            bulk.pass_only(MIB)
            w.win.Put(np.ones(MIB, "i8"), 1)
            network.wait_until(lambda: len(bulk.sent) == bulk.allowance)
            w.win.Rget_accumulate(ONE, old, 1, w.at(1, MIB)).Wait()
            assert old[0] == 7
            with locked(other.win, 1):
                other.win.Fetch_and_op(ONE, old, 1)
            assert old[0] == 8
            bulk.resume()
            w.win.Unlock(1)
        WORLD.Barrier()
        assert w.rank == 0 or (w.local.sum(), w.local[-1]) == (MIB + 8, 8)


def order():
    """The lane of the earlier accumulate is held up, so the later one would pass it if it could."""
    last = np.zeros(1, "i8")
    with expose("create", np.zeros(BULK, "i8")) as w:
        if w.rank == 0:
            w.win.Lock(1, MPI.LOCK_SHARED, MPI.MODE_NOCHECK)
            for wire, counts in zip(open_lanes(w), [(1, BULK), (BULK, 1)], strict=True):
                wire.pass_only(0)
                threading.Timer(0.2, wire.resume).start()
                for value, count in enumerate(counts, 1):
                    w.win.Accumulate(np.full(count, value), 1, w.at(1, BULK - count), MPI.REPLACE)
                w.win.Flush(1)
                w.win.Get(last, 1, w.at(1, BULK - 1))
                w.win.Flush(1)
                assert last[0] == 2, counts
            w.win.Unlock(1)
        WORLD.Barrier()


def mixed():
    """Rank 0's memory is changed by its neighbour directly, and by its agent for the two ranks of the other host."""
    network.pretend_hosts(2)
    rounds, value = 300, np.zeros(1, "i8")
    with expose("allocate", np.zeros(2 + BULK, "i8")) as w:
        assert {"shm", "tcp"} <= w.transports
        tickets, ones = [], np.ones(BULK, "i8")
        with w.epoch():
            for _ in range(rounds):
                w.win.Accumulate(ones, 0, w.at(0, 2))
                w.win.Fetch_and_op(ONE, value, 0)
                w.win.Flush(0)
                tickets.append(int(value[0]))
                w.win.Fetch_and_op(0 * ONE, value, 2)  # keeps the first host in step with the second
                w.win.Flush(2)
        for _ in range(rounds):
            with locked(w.win, 0):
                w.win.Get(value, 0, w.at(0, 1))
                w.win.Flush(0)
                w.win.Put(value + 1, 0, w.at(0, 1))
        assert sorted(WORLD.allreduce(tickets)) == list(range(rounds * w.size))
        assert (w.settled() == (rounds * w.size if w.rank == 0 else 0)).all()
        assert not network.dialed(w.rank ^ 1)


play(flood, unflushed, round_trips, overtaking, order, mixed)
