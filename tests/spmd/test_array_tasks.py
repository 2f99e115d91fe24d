"""`tasks` hands out each number once."""

import itertools

import pytest
from mpi4py import MPI
from support.windows import WORLD

from osc_rdma import tasks


def of_all(numbers, comm=WORLD):
    return sorted(itertools.chain(*comm.allgather(list(numbers))))


@pytest.mark.parametrize("count", [0, 1, 50])
def test_each_number_is_drawn_once(count):
    numbers = tasks(count)
    assert of_all(numbers) == list(range(count))
    assert list(numbers) == []


def test_numbers_go_to_whoever_asks():
    numbers = tasks(9, WORLD)
    if WORLD.rank == WORLD.size - 1:
        assert list(numbers) == list(range(9))
    WORLD.Barrier()
    assert list(numbers) == []


def test_a_loop_may_end_early_on_some_ranks():
    for _ in range(3):
        assert of_all(itertools.islice(tasks(20), 1 if WORLD.rank else None)) == list(range(20))


def test_an_iterator_that_one_rank_still_holds_is_not_disturbed():
    first = tasks(10)
    if WORLD.rank != WORLD.size - 1:
        first = iter(())
    drawn = list(itertools.islice(first, 4))
    assert of_all(tasks(30)) == list(range(30))
    assert of_all([*drawn, *first]) == list(range(10))


def test_counters_end_with_their_communicator():
    half = WORLD.Split(WORLD.rank % 2)
    assert of_all(tasks(7, half), half) == list(range(7))
    unfinished = tasks(7, half)
    half.Free()
    with pytest.raises(MPI.Exception, match="freed"):
        next(unfinished)


def test_a_bad_count_on_one_rank_fails_on_all():
    with pytest.raises(ValueError if WORLD.rank == 0 else MPI.Exception, match="-1 is negative"):
        tasks(-1 if WORLD.rank == 0 else 3)
    if WORLD.size > 1:
        with pytest.raises(ValueError, match="rank 0 has 0, rank 1 has 1"):
            tasks(WORLD.rank)
