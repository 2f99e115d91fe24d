"""Indexing, atomics and ghost cells against NumPy, on random shapes and grids."""

import numpy as np
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.arrays import settled
from support.blocks import blocks, examples, naming, with_indices
from support.windows import WORLD


def numbered(shape, dtype):
    return (np.arange(np.prod(shape, dtype=int)) % 100).reshape(shape).astype(dtype)


def test_indexing_has_numpys_meaning_and_never_sees_the_halo():
    for form, indices in examples(with_indices(blocks()), 30):
        expected = form.whole()
        with form.filled(expected) as a:
            for turn, index in enumerate(indices):
                with naming(form, index):
                    assert_array_equal(a[index], expected[index], strict=True)
                    assert_array_equal(a.take_async(index).wait(), expected[index], strict=True)
                    a.sync()
                    shape = np.shape(expected[index])
                    values = [numbered(shape, form.dtype), 7, numbered(shape[-1:], "i4"), numbered(shape, "f8")][turn]
                    expected[index] = values
                    if WORLD.rank == turn % WORLD.size:
                        a.put_async(index, values).wait() if turn == 3 else a.__setitem__(index, values)
                    assert_array_equal(settled(a), expected[a.local_slices])
            assert np.count_nonzero(a.padded) == np.count_nonzero(a.local)


def test_atomics_have_numpys_meaning():
    for form, indices in examples(with_indices(blocks(["i4", "u8", "f8"])), 20):
        expected = form.whole()
        places = np.arange(expected.size).reshape(form.shape)
        with form.filled(expected) as a:
            for turn, index in enumerate(indices):
                with naming(form, index):
                    values = numbered(np.shape(places[index]), form.dtype)
                    np.add.at(expected.reshape(-1), places[index], WORLD.size * (values + 1))
                    a.accumulate(index, values)
                    a.accumulate_async(index, 1).wait()
                    assert_array_equal(settled(a), expected[a.local_slices])
                    guesses = np.where(values % 3, expected[index], 0).astype(form.dtype)
                    olds = one_by_one(expected.reshape(-1), places[index], values, guesses if turn % 2 else None)
                    if WORLD.rank == turn % WORLD.size:
                        got = (
                            a.compare_swap(index, guesses, values)
                            if turn % 2
                            else a.fetch_op(index, values, MPI.REPLACE)
                        )
                        assert_array_equal(got, olds, strict=True)
                    assert_array_equal(settled(a), expected[a.local_slices])
            assert np.count_nonzero(a.padded) == np.count_nonzero(a.local)


def one_by_one(flat, places, values, guesses):
    """Swap, if the guess is right or there is none. Return the old values."""
    olds = np.empty_like(values)
    for at in np.ndindex(values.shape):
        olds[at] = flat[places[at]]
        if guesses is None or guesses[at] == olds[at]:
            flat[places[at]] = values[at]
    return olds


def padded_by_numpy(whole, form, outside):
    for axis, (width, is_periodic) in enumerate(zip(form.ghosts, form.periodic, strict=True)):
        widths = [(width, width) if each == axis else (0, 0) for each in range(whole.ndim)]
        if is_periodic and whole.shape[axis]:
            whole = np.pad(whole, widths, "wrap") if whole.size else np.pad(whole, widths, "empty")
        else:
            whole = np.pad(whole, widths, constant_values=outside)
    return whole


def test_an_update_fills_the_halo_as_numpy_pads_and_leaves_what_lies_outside():
    for form in examples(blocks(least_halo=1), 40):
        with naming(form), form.filled(form.whole()) as a:
            window = tuple(slice(s.start, s.stop + 2 * w) for s, w in zip(a.local_slices, form.ghosts, strict=True))
            a.padded[...] = 111
            for step in range(5):
                whole = form.whole(step)
                a.local[...] = whole[a.local_slices]
                if (step + WORLD.rank) % 2:
                    a.update_ghosts()
                else:
                    update = a.update_ghosts_async()
                    a.local[...] = 0
                    while step == 2 and not update.test():
                        pass
                    update.wait()
                    a.local[...] = whole[a.local_slices]
                assert_array_equal(a.padded, padded_by_numpy(whole, form, 111)[window], strict=True)
