"""Single elements take no lock, and stay exact all the same beside the accumulates that do.

All ranks aim at rank 0. On a `Create` window, its own calls thus race with its agent, and with copies by `cma`.
"""

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.windows import WORLD, describe, expose

import osc_rdma

STRIPE = 16384
ROOM = 5 * STRIPE


def bulk_accumulates(element, middle, reach):
    """For each layout around element `middle`: the indices that it names, in order, and its datatype."""
    near = np.arange(middle - reach, middle + reach)
    lists = [near, near[::2], near[1::2], np.random.default_rng(0).permutation(near), np.arange(2 * middle)]
    for indices in lists:
        step = int(indices[1] - indices[0])
        if (np.diff(indices) == step).all():
            yield indices, int(indices[0]), element.Create_vector(indices.size, 1, step).Commit()
        else:
            yield indices, 0, element.Create_indexed_block(1, indices.tolist()).Commit()


def own_updates(dtype, turns):
    """Operators in turn (None is compare-and-swap), their operands, and the element's values before and after each."""
    effects = [(MPI.REPLACE, lambda old, new: new), (MPI.SUM, np.add), (MPI.NO_OP, lambda old, new: old)]
    effects += [(MPI.MAX, np.maximum)] * (dtype.kind != "c") + [(None, lambda old, new: new)] * (dtype.kind in "iu")
    ops, values = [], np.zeros((turns + 1, 1), dtype)
    operands = np.random.default_rng(WORLD.rank).integers(1, 60, (turns, 1)).astype(dtype)
    for turn in range(turns):
        op, effect = effects[turn % len(effects)]
        ops.append(op)
        values[turn + 1] = effect(values[turn], operands[turn])
    return ops, operands, values


def race(w, dtype, skew):
    """Around a border of stripes, all ranks add to two elements, and each updates one that is its own.

    Bulk accumulates add 1 to the former and 0 to the latter. So they rewrite both, and would undo what they overlap.
    The elements lie `skew` bytes before the multiples of their size.
    """
    element, size = MPI.Datatype.fromcode(dtype.char), dtype.itemsize
    turns = 10_000 if w.transports <= {"shm", "cma", "fifo"} else w.scaled(500, 5)  # an overlap takes nanoseconds
    middle = w.scaled(STRIPE, 1024) // size + 1
    start = 2 * STRIPE - w.at(0) % STRIPE - middle * size - skew
    owned = [middle + (1 + rank // 2 if rank % 2 else -2 - rank // 2) for rank in range(w.size)]
    addends, added = np.ones(2 * middle, dtype), np.zeros(2 * middle, int)
    addends[owned] = 0
    bulk = [(addends[indices], indices, (w.at(0, start + first * size), 1, layout))
            for indices, first, layout in bulk_accumulates(element, middle, w.size + 2)]  # fmt: skip
    choices = [4 if turn % 200 == 4 else turn % 4 for turn in range(turns)]
    ops, operands, values = own_updates(dtype, turns)
    one, seen, own = np.ones(1, dtype), np.zeros_like(operands), w.at(0, start + owned[w.rank] * size)

    with w.epoch():
        w.comm.Barrier()
        for turn, (op, choice) in enumerate(zip(ops, choices, strict=True)):
            w.win.Accumulate(bulk[choice][0], 0, bulk[choice][2])
            w.win.Accumulate(one, 0, w.at(0, start + (middle - turn % 2) * size))
            if op is None:
                w.win.Compare_and_swap(operands[turn], values[turn], seen[turn], 0, own)
            else:
                w.win.Fetch_and_op(operands[turn], seen[turn], 0, own, op)
            if turn % 500 < 20:  # or else they travel in batches
                w.win.Flush(0)

    for choice, (_, indices, (_, _, layout)) in enumerate(bulk):
        added[indices] += choices.count(choice)
        layout.Free()
    added[middle - 1 : middle + 1] += turns // 2, turns - turns // 2
    expected = w.comm.allreduce(added).astype(dtype)
    expected[owned] = w.comm.allgather(values[-1, 0])
    final = w.comm.bcast(w.settled())[start : start + expected.nbytes].view(dtype)
    assert_array_equal(final, expected)
    assert_array_equal(seen, values[:-1])


@pytest.mark.parametrize("dtype", ["u1", "i2", "i4", "i8", "f4", "f8", "c8", "c16"])
def test_aligned_elements_stay_exact_beside_bulk_accumulates(flavor, dtype):
    with expose(flavor, np.zeros(ROOM, "u1")) as w:
        race(w, np.dtype(dtype), skew=0)


@pytest.mark.parametrize("dtype", ["i2", "i8", "c16"])
def test_unaligned_elements_stay_exact_and_so_does_one_in_two_stripes(flavor, dtype):
    with expose(flavor, np.zeros(ROOM, "u1")) as w:
        race(w, np.dtype(dtype), skew=1)


@pytest.mark.parametrize("zeros", [np.zeros, osc_rdma.zeros], ids=["ordinary", "shareable"])
def test_an_element_in_two_stripes_stays_exact_though_its_address_is_aligned(zeros):
    local = zeros(ROOM, "u1")[4:]
    win = osc_rdma.Win.Create(local, 1, comm=WORLD)
    race(describe(win, local), np.dtype("i8"), skew=4)
    win.Free()


@pytest.mark.parametrize("dtype", ["i4", "f8"])
def test_an_arrays_elements_stay_exact_beside_scattered_accumulates(dtype):
    with expose("allocate", np.zeros(1)) as w:
        turns = w.scaled(500, 4)
    with osc_rdma.GlobalArray(4 * WORLD.size, dtype, WORLD) as array:
        indices = np.array([3, 1, 0, 1] * 8)
        for _ in range(turns):
            array.accumulate(indices, 1)
            array.fetch_op(1, 1)
        array.sync()
        assert_array_equal(array[:4], np.array([8, 17, 0, 8]) * turns * WORLD.size)
