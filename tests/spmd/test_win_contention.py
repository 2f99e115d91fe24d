"""Invariants that hold exactly, however the ranks' operations interleave."""

import time

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.windows import WORLD, dynamic_over, expose, keep_progressing, locked

import osc_rdma

ONE = np.ones(1, "i8")


def test_an_exclusive_lock_makes_get_then_put_atomic(any_flavor):
    with expose(any_flavor, np.zeros(1, "i8")) as w:
        rounds, value = w.scaled(100, 4), np.zeros(1, "i8")
        for _ in range(rounds):
            with locked(w.win, 0):
                w.win.Get(value, 0, w.at(0))
                w.win.Flush(0)
                value += 1
                w.win.Put(value, 0, w.at(0))
        assert w.settled()[0] == (rounds * w.size if w.rank == 0 else 0)


def test_readers_never_see_a_writers_work_half_done(flavor):
    with expose(flavor, np.zeros(2, "i8")) as w:
        for turn in range(w.scaled(120, 6)):
            pair, role = np.full(2, 1000 * w.rank + turn), (turn + w.rank) % 3
            if role == 0:
                with locked(w.win, 0):
                    for half in range(2):
                        w.win.Put(pair[:1], 0, w.at(0, half))
                        w.win.Flush(0)
            else:
                with w.epoch() if role == 1 else locked(w.win, 0, MPI.LOCK_SHARED):
                    w.win.Get(pair, 0, w.at(0))
                assert pair[0] == pair[1]


def test_tickets_from_all_kinds_of_atomics_form_a_permutation(any_flavor):
    with expose(any_flavor, np.zeros(1, "i8")) as w:
        rounds, tickets, seen = w.scaled(600, 6), [], np.zeros(1, "i8")
        with w.epoch():
            for turn in range(rounds):
                guess, kind = seen.copy(), turn % 3
                if kind == 2:
                    successor = guess + 1
                    w.win.Compare_and_swap(successor, guess, seen, 0, w.at(0))
                else:
                    (w.win.Fetch_and_op, w.win.Get_accumulate)[kind](ONE, seen, 0, w.at(0))
                w.win.Flush(0)
                if kind < 2 or seen[0] == guess[0]:
                    tickets.append(int(seen[0]))
                    seen += 1
        assert tickets == sorted(tickets)
        drawn = sorted(w.comm.allreduce(tickets))
        assert drawn == list(range(len(drawn)))
        assert w.settled()[0] == (len(drawn) if w.rank == 0 else 0)


def test_overlapping_accumulates_of_all_sizes_lose_no_update(any_flavor):
    length = 20_000
    with expose(any_flavor, np.zeros(length)) as w:
        random, ones, added = np.random.default_rng(w.rank), np.ones(length), np.zeros(length)
        with w.epoch():
            for turn in range(w.scaled(200, 4)):
                count = (1, 9, 700, w.scaled(length, 2000))[turn % 4]
                first = int(random.integers(max(0, 8192 - count), min(8192, length - count) + 1))
                w.win.Accumulate(ones[:count], 0, w.at(0, first))
                added[first : first + count] += 1
        total = w.comm.allreduce(added)
        assert_array_equal(w.settled(), total if w.rank == 0 else 0)


def test_accumulates_under_exclusive_and_shared_locks_add_up(flavor):
    with expose(flavor, np.zeros(64, "i8")) as w:
        rounds, ones = w.scaled(100, 4), np.ones(64, "i8")
        for turn in range(rounds):
            with locked(w.win, 0, (MPI.LOCK_SHARED, MPI.LOCK_EXCLUSIVE)[(turn + w.rank) % 2]):
                w.win.Accumulate(ones, 0, w.at(0))
        assert_array_equal(w.settled(), rounds * w.size if w.rank == 0 else 0)


def test_no_element_is_ever_torn(flavor):
    """Elements of 16 bytes, some of which straddle cache lines and pages."""
    with expose(flavor, np.zeros(1300, "i8")) as w, w.epoch():
        for turn in range(w.scaled(150, 4)):
            count = (1, 600)[turn % 2]
            mine, seen = np.full(count, (turn * w.size + w.rank) * (1 + 1j)), np.zeros(count, complex)
            op = MPI.NO_OP if turn % 3 == 2 else MPI.REPLACE
            w.win.Get_accumulate(mine, seen, 0, w.at(0, 7), op)
            w.win.Flush(0)
            assert_array_equal(seen.real, seen.imag)


def test_one_origins_accumulates_keep_their_order_across_sizes(any_flavor):
    length = 40_000
    with expose(any_flavor, np.zeros(length, "i8")) as w:
        counts = w.scaled([length, 1, 3000, 2, length, 40, 1, 9000, 1] * 3, [3000, 1, 40, 1])
        expected, sources = np.zeros(length, "i8"), [np.full(count, turn + 1) for turn, count in enumerate(counts)]
        seen = np.zeros((len(counts), 1), "i8")
        with w.epoch():
            for source, word in zip(sources, seen, strict=True):
                w.win.Accumulate(source, w.right, w.at(w.right), MPI.REPLACE)
                w.win.Fetch_and_op(ONE, word, w.right, w.at(w.right, source.size - 1))
                expected[: source.size] = source
                expected[source.size - 1] += 1
        assert_array_equal(seen.ravel(), np.arange(len(counts)) + 1)
        assert_array_equal(w.settled(), expected)


def test_unaligned_writes_never_disturb_a_neighbours_bytes(flavor):
    """Each rank owns three bytes beside the others', and finds in them only what it last wrote."""
    with expose(flavor, np.zeros(3 * WORLD.size + 1, "u1")) as w, w.epoch():
        place, seen = w.at(0, 1 + 3 * w.rank), np.zeros(3, "u1")
        for turn in range(w.scaled(150, 4)):
            mine = np.full(3, turn + 1, "u1")
            w.win.Put(mine, 0, place)
            w.win.Flush(0)
            w.win.Accumulate(mine, 0, place)
            w.win.Get_accumulate(mine, seen, 0, place)
            w.win.Flush(0)
            assert_array_equal(seen, 2 * mine)


def test_data_is_complete_when_the_flag_after_its_flush_is_seen(flavor):
    with expose(flavor, np.zeros(1 + 8 * 500, "i8")) as w, w.epoch():
        flag = np.zeros(1, "i8")
        for turn in range(w.scaled(8, 2)):
            data = np.full(500, turn + 1)
            w.win.Put(data, w.right, w.at(w.right, 1 + 500 * turn))
            w.win.Flush(w.right)
            w.win.Accumulate(ONE, w.right, w.at(w.right))
            w.win.Flush(w.right)
            while flag[0] <= turn:
                w.comm.Iprobe()
                time.sleep(0)
                w.win.Fetch_and_op(ONE, flag, w.rank, w.at(w.rank), MPI.NO_OP)
                w.win.Flush(w.rank)
            w.win.Sync()
            assert_array_equal(w.local[1 + 500 * turn :][:500], data)


@pytest.mark.skipif(WORLD.size < 3, reason="needs two readers and a writer")
@pytest.mark.parametrize("reading", ["lock", "lock_all"])
def test_overlapping_readers_do_not_starve_a_writer(reading):
    with expose("allocate", np.zeros(1, "i8")) as w:
        flag, deadline = np.zeros(1, "i8"), time.monotonic() + 20
        if w.rank == 0:
            keep_progressing(0.05)
            with locked(w.win, 0):
                w.win.Put(ONE, 0)
        while w.rank > 0 and not flag[0]:
            assert time.monotonic() < deadline, "the writer never got the lock"
            with w.epoch() if reading == "lock_all" else locked(w.win, 0, MPI.LOCK_SHARED):
                w.win.Get(flag, 0)
                w.win.Flush(0)
                keep_progressing(0.013 + 0.007 * w.rank)
        assert w.settled()[0] == (w.rank == 0)


@pytest.mark.parametrize("zeros", [np.zeros, osc_rdma.zeros], ids=["ordinary", "shareable"])
def test_a_steady_region_stays_reachable_while_others_come_and_go(zeros):
    rows = zeros((41, 4), "i8")
    rows[:] = np.arange(41)[:, None]
    with dynamic_over(rows) as w:
        w.win.Attach(rows[20])
        w.comm.Barrier()
        random, others, got = np.random.default_rng(w.rank), [*range(20), *range(21, 41)], np.zeros(3, "i8")
        rounds = w.scaled(150, 4)
        for _ in range(rounds):
            passing = random.choice(others, 6, replace=False)
            with locked(w.win, w.right, MPI.LOCK_SHARED):
                for change in (w.win.Attach, w.win.Detach):
                    for row in passing:
                        change(rows[row])
                    got[:] = 0
                    w.win.Get(got, w.right, w.at(w.right, 81))
                    w.win.Accumulate(ONE, w.right, w.at(w.right, 80))
                    w.win.Flush(w.right)
                    assert_array_equal(got, 20)
        assert w.settled()[20, 0] == 20 + 2 * rounds
        w.win.Detach(rows[20])
