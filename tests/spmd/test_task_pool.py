"""`TaskPool` runs each task once, and all loops end together."""

import pytest
from mpi4py import MPI
from support.windows import WORLD, fails_with

from osc_rdma import TaskPool

LAST = WORLD.size - 1


def children(node):
    """Of an uneven tree. A node is its path from the root."""
    return [(*node, child) for child in range(0 if len(node) == 9 else 1 + (sum(node) + len(node)) % 3)]


def subtree(node):
    return [node, *(below for child in children(node) for below in subtree(child))]


def test_a_tree_of_tasks_is_counted_exactly():
    pool, ran = TaskPool([()] if WORLD.rank == LAST else [], WORLD), []
    for node in pool:
        ran.append(node)
        for child in children(node):
            pool.put(child)
    assert sorted(WORLD.allreduce(ran)) == sorted(subtree(()))
    assert list(pool) == []
    with fails_with(MPI.ERR_RMA_SYNC, "only before the pool's loop, or from inside it"):
        pool.put(())


def test_the_tasks_of_a_rank_that_is_busy_are_stolen():
    """Rank 0 stays in its first task until the others have run all the rest."""
    if WORLD.size == 1:
        pytest.skip("needs a thief")
    pool = TaskPool(range(9) if WORLD.rank == 0 else None, WORLD)
    if WORLD.rank:
        WORLD.Barrier()
    for task in pool:
        if WORLD.rank:
            WORLD.send(task, 0)
        else:
            WORLD.Barrier()
            assert sorted([task, *(WORLD.recv() for _ in range(8))]) == list(range(9))


def test_an_exception_ends_the_other_loops_with_an_error():
    def loop_for_ever():
        pool = TaskPool([None] * 2, comm)
        for task in pool:
            pool.put(task)
            if comm.rank == LAST:
                raise ZeroDivisionError

    comm = WORLD.Dup()
    with pytest.raises(ZeroDivisionError) if comm.rank == LAST else fails_with(MPI.ERR_OTHER, f"rank {LAST} has left"):
        loop_for_ever()
    assert list(TaskPool([], comm)) == []
    comm.Free()


def test_a_task_that_cannot_be_pickled_fails_on_all():
    with pytest.raises(TypeError if WORLD.rank == LAST else MPI.Exception, match="cannot pickle"):
        TaskPool([(n for n in ())] if WORLD.rank == LAST else [1], WORLD)
