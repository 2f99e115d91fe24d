"""The request-based operations return requests that MPI's own completion calls accept."""

import numpy as np
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.windows import expose


def test_a_finished_request_has_its_result_and_no_longer_needs_its_source(any_flavor):
    rows = np.arange(4 * 700).reshape(4, 700)
    with expose(any_flavor, rows.ravel()) as w:
        sources, results = np.full((4, 700), 5), np.zeros_like(rows)
        places = [w.at(w.right, 700 * row) for row in range(4)]
        with w.epoch():
            requests = [
                w.win.Rput(sources[0], w.right, places[0]),
                w.win.Raccumulate(sources[1], w.right, places[1], MPI.PROD),
                w.win.Rget(results[2], w.right, places[2]),
                w.win.Rget_accumulate(sources[3], results[3], w.right, places[3]),
            ]
            assert all(isinstance(request, MPI.Request) and request for request in requests)
            MPI.Request.Waitall(requests)
            assert not any(requests)
            sources[:] = -1
            assert_array_equal(results[2:], rows[2:])
        assert_array_equal(w.settled().reshape(4, -1), [sources[0] * -5, rows[1] * 5, rows[2], rows[3] + 5])


def test_waitany_reports_each_request_once_beside_messages(flavor):
    with expose(flavor, np.arange(4)) as w:
        got, note = np.full((4, 1), -1), np.zeros(1)
        with w.epoch():
            requests = [w.win.Rget(word, w.right, w.at(w.right, index)) for index, word in enumerate(got)]
            requests += [w.comm.Irecv(note, w.left), w.comm.Isend(np.ones(1), w.right)]
            finished = list(iter(lambda: MPI.Request.Waitany(requests), MPI.UNDEFINED))
            assert sorted(finished) == list(range(6))
            assert_array_equal(got.ravel(), np.arange(4))


def test_polling_alone_finishes_a_request(flavor):
    with expose(flavor, np.arange(3000)) as w:
        got = np.zeros(3000, "i8")
        with w.epoch():
            request = w.win.Rget(got, w.right, w.at(w.right))
            while not request.Test():
                pass
            assert_array_equal(got, np.arange(3000))


def test_a_request_may_be_waited_for_after_its_epoch(flavor):
    with expose(flavor, np.zeros(1, "i8")) as w:
        with w.epoch():
            request = w.win.Rput(np.array([8]), w.right, w.at(w.right))
        request.Wait()
        assert_array_equal(w.settled(), 8)
