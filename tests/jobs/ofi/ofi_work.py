"""What each operation costs rank 0 in work requests, copies and registrations. The argument names a profile."""

import functools
import sys

import numpy as np
from support.extension import built
from support.launch import TESTS
from support.ofi import counted, hosts_with_cards, work_of
from support.process import MIB
from support.reporting import finish
from support.windows import MAIN_FLAVORS, WORLD, expose

profile = hosts_with_cards(sys.argv[1]).profile
WRITE = {"writes": 1} if profile.delivers else {"writes": 1, "reads": 1}  # the read shows that the write has landed
READ = {"reads": 1}
COPY = {"copies": 1}
caller = built(TESTS / "compiled" / "caller.pyx") if sys.argv[1] == "verbs" else None


def check_transfers(w):
    cost, start = functools.partial(work_of, w.win, 1), w.at(1)
    tiny, small, large = np.ones(8, "u1"), np.ones(4096, "u1"), np.ones(MIB, "u1")
    assert cost(lambda: w.win.Put(tiny, 1, start)) == WRITE
    assert cost(lambda: w.win.Put(small, 1, start)) == WRITE | COPY
    assert cost(lambda: w.win.Get(tiny, 1, start)) == READ | COPY
    assert caller is None or cost(lambda: caller.put(w.win, 1, start, 7)) == WRITE | COPY
    with counted() as work:
        assert cost(lambda: w.win.Put(large, 1, start)) == WRITE
        assert cost(lambda: w.win.Get(large, 1, start)) == READ
        assert cost(lambda: w.win.Put(large[999:5000], 1, start)) == WRITE
    assert work["registrations"] == 1


def check_a_window_as_the_origin_buffer(w):
    with counted() as work:
        assert work_of(w.win, 1, lambda: w.win.Get(w.local[:4096], 1, w.at(1))) == READ
        assert work_of(w.win, 1, lambda: w.win.Put(w.local, 1, w.at(1))) == WRITE
    assert work["registrations"] == 0


def check_messages(w):
    one, old = np.ones(1, "i8"), np.zeros(1, "i8")
    assert work_of(w.win, 1, lambda: w.win.Fetch_and_op(one, old, 1, w.at(1))) == {"sends": 1}
    batched = work_of(w.win, 1, lambda: [w.win.Accumulate(one, 1, w.at(1)) for _ in range(200)])
    assert set(batched) == {"sends"}
    assert batched["sends"] < 20


for flavor in MAIN_FLAVORS:
    with expose(flavor, np.zeros(MIB, "u1")) as w, w.epoch():
        assert "ofi" in w.transports
        if w.rank == 0:
            w.win.Put(np.ones(1, "u1"), 1, w.at(1))  # the region of a dynamic window is known from here on
            w.win.Flush(1)
        WORLD.Barrier()
        with counted() as work:
            WORLD.Barrier()
            if w.rank == 0:
                check_transfers(w)
            if w.rank == 0 and flavor != "dynamic":
                check_a_window_as_the_origin_buffer(w)
            WORLD.Barrier()
        WORLD.Barrier()
        if w.rank == 1:
            assert work.pop("sends") < 10, "the target has answered more than pings"
            assert not any(work.values())
        else:
            check_messages(w)
        WORLD.Barrier()
finish()
