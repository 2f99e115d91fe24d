"""The request-based operations return requests that MPI's own completion calls accept."""

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.windows import expose, fails_with, hinted, hints_of


@pytest.fixture(params=["overlap", "finished"])
def info(request):
    with hinted(osc_rdma_requests=request.param) as hints:
        yield hints


def test_a_finished_request_has_its_result_and_no_longer_needs_its_source(any_flavor, info):
    rows = np.arange(4 * 700).reshape(4, 700)
    with expose(any_flavor, rows.ravel(), info=info) as w:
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


def by_waitany(requests):
    return list(iter(lambda: MPI.Request.Waitany(requests), MPI.UNDEFINED))


def by_waitsome(requests):
    return [index for indices in iter(lambda: MPI.Request.Waitsome(requests), None) for index in indices]


def by_testsome(requests):
    return [index for indices in iter(lambda: MPI.Request.Testsome(requests), None) for index in indices]


def by_wait(requests):
    return [index for index, request in reversed(list(enumerate(requests))) if request.Wait() and not request]


@pytest.mark.parametrize("complete", [by_waitany, by_waitsome, by_testsome, by_wait])
def test_each_request_is_reported_once_beside_messages(flavor, info, complete):
    with expose(flavor, np.arange(4), info=info) as w:
        got, note = np.full((4, 1), -1), np.zeros(1)
        with w.epoch():
            requests = [w.win.Rget(word, w.right, w.at(w.right, index)) for index, word in enumerate(got)]
            requests += [w.comm.Irecv(note, w.left), w.comm.Isend(np.ones(1), w.right)]
            assert sorted(complete(requests)) == list(range(6))
            assert_array_equal(got.ravel(), np.arange(4))


def test_polling_alone_finishes_a_request(flavor, info):
    with expose(flavor, np.arange(3000), info=info) as w:
        got = np.zeros(3000, "i8")
        with w.epoch():
            request = w.win.Rget(got, w.right, w.at(w.right))
            while not request.Test():
                pass
            assert_array_equal(got, np.arange(3000))


def test_a_request_may_be_waited_for_after_its_epoch(flavor, info):
    with expose(flavor, np.zeros(1, "i8"), info=info) as w:
        with w.epoch():
            request = w.win.Rput(np.array([8]), w.right, w.at(w.right))
        request.Wait()
        assert_array_equal(w.settled(), 8)


def test_thousands_of_requests_of_two_sizes_may_be_unfinished(flavor, info):
    with expose(flavor, np.arange(5000), info=info) as w:
        sizes = [5000 if index % 100 == 0 else 1 for index in range(w.scaled(3000, 300))]
        results = [np.full(size, -1) for size in sizes]
        with w.epoch():
            MPI.Request.Waitall([w.win.Rget(result, w.right, w.at(w.right, 5000 - result.size)) for result in results])
            assert_array_equal(np.concatenate(results), np.concatenate([np.arange(5000 - n, 5000) for n in sizes]))


def test_a_flush_completes_requests(flavor, info):
    with expose(flavor, np.arange(2), info=info) as w:
        got = np.full((2, 1), -1)
        with w.epoch():
            requests = [w.win.Rget(word, w.right, w.at(w.right, index)) for index, word in enumerate(got)]
            w.win.Flush(w.right)
            assert_array_equal(got.ravel(), [0, 1])
            assert MPI.Request.Testall(requests)


def test_accumulates_keep_their_order_with_and_without_requests(flavor, info):
    with expose(flavor, np.ones(1, "i8"), info=info) as w:
        seen = np.zeros(1, "i8")
        with w.epoch():
            first = w.win.Raccumulate(np.array([2]), w.right, w.at(w.right))
            w.win.Accumulate(np.array([5]), w.right, w.at(w.right), MPI.PROD)
            w.win.Rget_accumulate(np.array([1]), seen, w.right, w.at(w.right)).Wait()
            assert seen[0] == 15
            first.Wait()
        assert_array_equal(w.settled(), 16)


@pytest.mark.unchecked("its result buffer is its target")
def test_a_get_onto_its_own_bytes_changes_nothing(flavor, info):
    with expose(flavor, np.arange(3000), info=info) as w:
        with w.epoch():
            w.win.Rget(w.local, w.rank, w.at(w.rank)).Wait()
            w.win.Get(w.local[:1], w.rank, w.at(w.rank))
        assert_array_equal(w.settled(), np.arange(3000))


def test_the_setting_is_reported_and_checked():
    with expose("allocate", np.zeros(1)) as w:
        with hinted(osc_rdma_requests="overlap") as hints:
            w.win.Set_info(hints)
        with hinted(osc_rdma_requests="soon") as hints, fails_with(MPI.ERR_INFO_VALUE, "osc_rdma_requests"):
            w.win.Set_info(hints)
        assert hints_of(w.win)["osc_rdma_requests"] == "overlap"
