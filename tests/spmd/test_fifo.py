"""The rings of `fifo` publish no slot before its data, and free slots in time."""

import numpy as np
from numpy.testing import assert_array_equal
from support.windows import expose, hinted, noise


def test_a_stream_of_mixed_sizes_arrives_whole_over_many_laps_of_the_ring(neighbours):
    """Each lap lays other bytes over the last one's, so a message that is read too early is wrong."""
    size = 4 << 20
    ends = np.cumsum(np.random.default_rng(1).choice([1, 8, 9, 63, 200, 2047, 2049, 20_001], 3000))
    cuts = ends[ends < size].tolist()
    with hinted(osc_rdma_transports="fifo") as info, expose("create", np.zeros(size, "u1"), neighbours, info) as w:
        for turn in range(3):
            sent, got = noise(size, turn, w.rank), np.zeros(size, "u1")
            with w.epoch():
                for move, buffer in ((w.win.Put, sent), (w.win.Get, got)):
                    for start, piece in zip([0, *cuts], np.split(buffer, cuts), strict=True):
                        move(piece, w.right, start)
                    w.win.Flush(w.right)
            assert np.array_equal(got, sent)
            assert np.array_equal(w.settled(), noise(size, turn, w.left))


def test_small_messages_lap_the_ring_many_times_before_one_flush(neighbours):
    count, one = 100_000, np.ones(1, "i8")
    with hinted(osc_rdma_transports="fifo") as info, expose("create", np.zeros(1, "i8"), neighbours, info) as w:
        tickets = np.zeros((count // 1000, 1), "i8")
        with w.epoch():
            for ticket in tickets:
                for _ in range(999):
                    w.win.Accumulate(one, w.right)
                w.win.Fetch_and_op(one, ticket, w.right)
        assert_array_equal(tickets.ravel(), np.arange(999, count, 1000))
        assert w.settled()[0] == count
