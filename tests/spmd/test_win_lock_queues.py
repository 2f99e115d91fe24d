"""The ticket locks where their counts wrap, and where two queues could wait for each other."""

import numpy as np
import pytest
from mpi4py import MPI
from support.windows import WORLD, expose, keep_progressing, locked

# Requests and completions, in the control block.
LOCK_WORDS, GATE_WORDS = slice(8, 10), slice(16, 18)


def test_locks_work_across_the_wrapping_of_their_counts():
    with expose("allocate", np.zeros(1, "i8")) as w:
        words = np.frombuffer(w.win._core.state.control, "u8")
        w.comm.Barrier()
        words[LOCK_WORDS] = words[GATE_WORDS] = ((1 << 32) - 3 << 32) + (1 << 31) - 3
        w.comm.Barrier()
        value = np.zeros(1, "i8")
        for _ in range(6):
            with locked(w.win, 0):
                w.win.Get(value, 0)
                w.win.Flush(0)
                w.win.Put(value + 1, 0)
            with locked(w.win, 0, MPI.LOCK_SHARED):
                pass
            with w.epoch():
                pass
        assert w.comm.bcast(w.settled()[0]) == 6 * w.size
        if w.rank == 0:
            assert max(words[LOCK_WORDS].max(), words[GATE_WORDS].max()) < (100 << 32)
            assert max(words[LOCK_WORDS][0], words[GATE_WORDS][0]) % (1 << 32) < (1 << 30) + 100


@pytest.mark.skipif(WORLD.size < 3, reason="needs a reader, a writer and a Lock_all")
def test_a_reader_gets_an_exclusive_lock_past_a_lock_all_that_waits_for_its_writer():
    with expose("allocate", np.zeros(1, "i8")) as w:
        if w.rank == 0:
            w.win.Lock(1, MPI.LOCK_SHARED)
        w.comm.Barrier()
        keep_progressing({0: 0.2, 2: 0.1}.get(w.rank, 0))
        if w.rank == 0:
            with locked(w.win, 2):
                w.win.Put(np.ones(1, "i8"), 2)
            w.win.Unlock(1)
        elif w.rank == 1:
            with locked(w.win, 1):
                pass
        elif w.rank == 2:
            with w.epoch():
                pass
        assert w.settled()[0] == (w.rank == 2)
