"""The simplest calls take a shortcut on mapped memory. A NumPy integer as the rank keeps a call from taking it."""

import numpy as np
import pytest
from mpi4py import MPI
from support.windows import EPOCHS, expose, fails_with

pytestmark = pytest.mark.parametrize("as_rank", [int, np.int64])

CALLS = {
    "Put": lambda win, data, old, rank, at: win.Put(data, rank, at),
    "Get": lambda win, data, old, rank, at: win.Get(old, rank, at),
    "Rput": lambda win, data, old, rank, at: win.Rput(data, rank, at).Wait(),
    "Accumulate": lambda win, data, old, rank, at: win.Accumulate(data, rank, at),
    "Get_accumulate": lambda win, data, old, rank, at: win.Get_accumulate(data, old, rank, at, MPI.PROD),
    "Fetch_and_op": lambda win, data, old, rank, at: win.Fetch_and_op(data, old, rank, at, MPI.NO_OP),
    "Compare_and_swap": lambda win, data, old, rank, at: win.Compare_and_swap(data, np.array([7]), old, rank, at),
}
# The target's word and the result, after a call with 3 on a word of 7.
OUTCOMES = {
    "Put": (3, 0),
    "Get": (7, 7),
    "Rput": (3, 0),
    "Accumulate": (10, 0),
    "Get_accumulate": (21, 7),
    "Fetch_and_op": (7, 7),
    "Compare_and_swap": (3, 7),
}


@pytest.mark.parametrize("call", CALLS)
def test_the_last_word_is_reached_and_nothing_past_either_end(call, as_rank):
    data, old = np.array([3]), np.array([0])
    with expose("allocate", np.full(4, 7)) as w:
        with w.epoch():
            w.win.Get(np.array([0]), w.right)  # a first call finds the target, and takes no shortcut
            for at in (-1, -8, 25, 32, 2**63 - 1):
                with fails_with(MPI.ERR_RMA_RANGE):
                    CALLS[call](w.win, data, old, as_rank(w.right), at)
            for rank in (w.size, -9):
                with fails_with(MPI.ERR_RANK):
                    CALLS[call](w.win, data, old, as_rank(rank), 0)
            CALLS[call](w.win, data, old, as_rank(w.right), 24)
        assert (*w.settled(), *old) == (7, 7, 7, *OUTCOMES[call])


@pytest.mark.parametrize("kind", EPOCHS)
def test_no_call_is_allowed_once_the_epoch_has_ended(kind, as_rank):
    data, old = np.array([3]), np.array([0])
    with expose("allocate", np.full(1, 7)) as w:
        with w.epoch(kind):
            for _ in range(3):
                w.win.Accumulate(data, as_rank(w.right), 0)
        for call in CALLS.values():
            with fails_with(MPI.ERR_RMA_SYNC):
                call(w.win, data, old, as_rank(w.right), 0)
        assert w.settled() == 16


def test_a_result_may_overlap_the_origin(as_rank):
    buffer = np.array([1, 2, 3])
    with expose("allocate", np.array([10, 20])) as w:
        with w.epoch():
            w.win.Get(np.array([0]), w.right)
            w.win.Flush(w.right)
            w.win.Get_accumulate(buffer[:2], buffer[1:], as_rank(w.right), 0)
        assert (*w.settled(), *buffer) == (11, 22, 1, 10, 20)


def test_a_result_that_is_read_only_is_refused(as_rank):
    data, old = np.array([3]), np.array([0])
    old.flags.writeable = False
    with expose("allocate", np.full(1, 7)) as w:
        with w.epoch():
            w.win.Get(np.array([0]), w.right)
            for call in ("Get", "Get_accumulate", "Fetch_and_op", "Compare_and_swap"):
                with pytest.raises((BufferError, ValueError), match=r"read-?only|writable"):
                    CALLS[call](w.win, data, old, as_rank(w.right), 0)
        assert (*w.settled(), *old) == (7, 0)
