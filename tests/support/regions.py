"""A dynamic window whose origins remember a region that has gone, so that only the target can refuse a transfer."""

import contextlib

import numpy as np

from support.windows import WORLD, dynamic_over

GONE = 4


@contextlib.contextmanager
def two_regions():
    """Collective: a window on words 0, 1 and 4, 5 of `arange(8)`."""
    with dynamic_over(np.arange(8)) as w:
        w.win.Attach(w.local[:2])
        w.win.Attach(w.local[GONE:][:2])
        WORLD.Barrier()
        yield w


def visit_both(w):
    """In an epoch: get from each region of the right rank."""
    for index in (0, GONE):
        w.win.Rget(np.zeros(1, "i8"), w.right, w.at(w.right, index)).Wait()


def detach_second(w):
    """Collective."""
    WORLD.Barrier()
    w.win.Detach(w.local[GONE:][:2])
    WORLD.Barrier()
