"""Checks of every window feature, through `Win`, with only the transport under test allowed."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from mpi4py import MPI

import osc_rdma
from osc_rdma import Win
from osc_rdma._transports.interface import Atomics, Transport
from osc_rdma._transports.selection import BUILT_IN
from osc_rdma.testing._checks import (
    LEFT,
    RANK,
    RIGHT,
    WORLD,
    Bytes,
    Failure,
    noise,
    require_equal,
    require_permutation,
)

_BYTES = 1 << 19
_ONE = np.ones(1, np.int64)


def _lacks_atomics(transport: Transport) -> bool:
    return transport.capabilities.atomics is Atomics.NONE


class Subject:
    """A window of `_BYTES` zeroed bytes on each rank, in which rank r's begin at displacement `starts[r]`."""

    def __init__(self, transport: Transport, flavor: str) -> None:
        able = transport.capabilities
        self.zeros: Callable[[int, str], Bytes] = osc_rdma.zeros if able.maps else np.zeros
        self.rounds = 4 if able.needs_target else 40  # where ranks outnumber cores, each then takes a time slice
        # One without atomics needs the one that maps the locks beside it.
        companions = [each.name for each in BUILT_IN if each.capabilities.maps and _lacks_atomics(transport)]
        info = MPI.Info.Create({"osc_rdma_transports": ",".join([*companions, transport.name])})
        self.local: Bytes = self.zeros(_BYTES, "u1")
        if flavor == "created":
            self.win = Win.Create(self.local, 1, info, WORLD)
        elif flavor == "dynamic":
            self.win = Win.Create_dynamic(info, WORLD)
            self.win.Attach(self.local)
        else:
            self.win = (Win.Allocate if flavor == "allocated" else Win.Allocate_shared)(_BYTES, 1, info, WORLD)
            self.local = np.asarray(self.win.tomemory(), np.uint8)
            self.local[:] = 0
        info.Free()
        self.starts: list[int] = WORLD.allgather(self.local.ctypes.data if flavor == "dynamic" else 0)
        self.right = self.starts[RIGHT]
        self.words = self.local.view(np.int64)

    @contextlib.contextmanager
    def epoch(self, kind: str = "lock_all") -> Iterator[Win]:
        """Collective: an epoch that covers the right neighbour at least. Afterwards the local memory is up to date."""
        win = self.win
        WORLD.Barrier()
        if kind == "fence":
            win.Fence()
            yield win
            win.Fence(MPI.MODE_NOSUCCEED)
        elif kind == "pscw":
            everyone = win.Get_group()
            win.Post(everyone)
            win.Start(everyone)
            everyone.Free()
            yield win
            win.Complete()
            win.Wait()
        elif kind == "lock":
            win.Lock(RIGHT)
            yield win
            win.Unlock(RIGHT)
        else:
            win.Lock_all()
            yield win
            win.Unlock_all()
        WORLD.Barrier()


def every_operation_works_in_every_epoch(subject: Subject) -> None:
    for kind in ("fence", "pscw", "lock", "lock_all"):
        subject.words[:6] = 10 * RANK + np.arange(6)
        mine, got = np.array([RANK + (1 << 40)]), np.zeros((4, 1), np.int64)
        with subject.epoch(kind) as win:
            win.Put(mine, RIGHT, subject.right)
            win.Accumulate(mine, RIGHT, subject.right + 8)
            win.Get(got[0], RIGHT, subject.right + 16)
            win.Get_accumulate(mine, got[1], RIGHT, subject.right + 24, MPI.REPLACE)
            win.Fetch_and_op(mine, got[2], RIGHT, subject.right + 32)
            win.Compare_and_swap(mine, np.array([10 * RIGHT + 5]), got[3], RIGHT, subject.right + 40)
        require_equal(got.ravel(), 10 * RIGHT + np.arange(2, 6), f"the values fetched under {kind}")
        kept, sent = 10 * RANK + np.arange(6), LEFT + (1 << 40)
        expected = [sent, kept[1] + sent, kept[2], sent, kept[4] + sent, sent]
        require_equal(subject.words[:6], expected, f"the values written under {kind}")


def transfers_of_any_size_and_alignment_touch_only_their_own_bytes(subject: Subject) -> None:
    pieces, start = [], 1
    for size in (1, 2, 7, 8, 63, 65, 1000, 4099, 70_001, 300_003):
        pieces.append(slice(start, start + size))
        start += size + 3
    source, got = noise(_BYTES, RANK), np.full(_BYTES, 255, np.uint8)
    subject.local[:] = 255
    with subject.epoch() as win:
        for move, buffer in ((win.Put, source), (win.Get, got)):
            for piece in pieces:
                move(buffer[piece], RIGHT, subject.right + piece.start)
            win.Flush(RIGHT)
    for found, origin, what in ((subject.local, LEFT, "memory after puts"), (got, RANK, "the buffer after gets")):
        expected, sent = np.full(_BYTES, 255, np.uint8), noise(_BYTES, origin)
        for piece in pieces:
            expected[piece] = sent[piece]
        require_equal(found, expected, what)


def derived_datatypes_skip_their_holes(subject: Subject) -> None:
    grid, got = np.arange(1, 61, dtype=np.int16).reshape(6, 10), np.zeros((6, 10), np.int16)
    block = MPI.INT16_T.Create_subarray([6, 10], [3, 2], [2, 5]).Commit()
    column = MPI.INT16_T.Create_vector(6, 1, 10).Commit()
    with subject.epoch() as win:
        win.Put([grid, 1, block], RIGHT, (subject.right, 1, column))
        win.Flush(RIGHT)
        win.Get_accumulate([grid, 1, column], [got, 1, block], RIGHT, (subject.right, 1, column))
    block.Free()
    column.Free()
    written, fetched = np.zeros_like(grid), np.zeros_like(grid)
    written[:, 0], fetched[2:5, 5:7] = grid[2:5, 5:7].ravel() + grid[:, 0], grid[2:5, 5:7]
    require_equal(subject.local.view(np.int16)[:60], written.ravel(), "the target")
    require_equal(got, fetched, "the result")


def accumulates_agree_with_numpy_and_keep_their_order(subject: Subject) -> None:
    steps = ((MPI.SUM, np.add, 40_000), (MPI.PROD, np.multiply, 1), (MPI.BXOR, np.bitwise_xor, 700))
    expected = np.zeros(40_001, np.int64)
    with subject.epoch() as win:
        for turn, (op, meaning, count) in enumerate((*steps, (MPI.MAX, np.maximum, 3), *steps[1:])):
            values = noise(8 * count, turn).view(np.int64)
            win.Accumulate(values, RIGHT, subject.right, op)
            expected[:count] = meaning(expected[:count], values)
    require_equal(subject.words[: expected.size], expected, "the target")


def concurrent_atomics_draw_each_ticket_once(subject: Subject) -> None:
    tickets = np.zeros((subject.rounds, 1), np.int64)
    with subject.epoch() as win:
        for ticket in tickets:
            win.Fetch_and_op(_ONE, ticket, 0, subject.starts[0])
    require_permutation(tickets.ravel().tolist())


def an_exclusive_lock_excludes(subject: Subject) -> None:
    win, tickets, value = subject.win, [], np.zeros(1, np.int64)
    for _ in range(subject.rounds):
        win.Lock(0)
        win.Get(value, 0, subject.starts[0])
        win.Flush(0)
        tickets.append(int(value[0]))
        win.Put(value + 1, 0, subject.starts[0])
        win.Unlock(0)
    require_permutation(tickets)


def neighbours_write_their_own_bytes_of_one_word(subject: Subject) -> None:
    place, seen = subject.starts[0] + 1 + 3 * RANK, np.zeros(3, np.uint8)
    with subject.epoch() as win:
        for turn in range(1, subject.rounds):
            mine = np.full(3, turn, np.uint8)
            win.Put(mine, 0, place)
            win.Flush(0)
            win.Get_accumulate(mine, seen, 0, place)
            win.Flush(0)
            require_equal(seen, mine, "bytes that only this rank changes")


def requests_and_local_flushes_free_their_buffers(subject: Subject) -> None:
    source, got = noise(9000, RANK), np.zeros((2, 9000), np.uint8)
    with subject.epoch() as win:
        win.Rput(source, RIGHT, subject.right).Wait()
        source[:] = 1
        win.Flush(RIGHT)
        win.Rget(got[0], RIGHT, subject.right).Wait()
        require_equal(got[0], noise(9000, RANK), "the result of Rget")
        win.Raccumulate(source, RIGHT, subject.right).Wait()
        win.Rget_accumulate(source, got[1], RIGHT, subject.right).Wait()
        require_equal(got[1], got[0] + 1, "the result of Rget_accumulate")
        win.Put(source, RIGHT, subject.right + 9000)
        win.Flush_local_all()
        source[:] = 0
    require_equal(subject.local[9000:18000], 1, "a put whose source changed after a local flush")


def a_notification_follows_its_data(subject: Subject) -> None:
    subject.win.Set_num_notify(1)
    with subject.epoch() as win:
        win.Put_notify(noise(9000, RANK), RIGHT, subject.right)
        win.Flush(RIGHT)
        win.Wait_notify()
        require_equal(subject.local[:9000], noise(9000, LEFT), "memory after the notification")


def threads_share_a_window(subject: Subject) -> None:
    def draw(_turn: int) -> int:
        ticket = np.zeros(1, np.int64)
        subject.win.Fetch_and_op(_ONE, ticket, 0, subject.starts[0])
        subject.win.Flush(0)
        return int(ticket[0])

    with subject.epoch(), ThreadPoolExecutor(2) as pool:
        tickets = list(pool.map(draw, range(subject.rounds)))
    require_permutation(tickets)


def regions_come_and_go(subject: Subject) -> None:
    win, pool = subject.win, subject.zeros(8 * 3000, "u1").reshape(8, 3000)
    start = WORLD.allgather(pool.ctypes.data)[RIGHT]
    regions = [row[:2999] for row in pool]
    for region in regions:
        win.Attach(region)
    for turn, rows in enumerate((range(8), range(1, 8, 2))):
        with subject.epoch():
            for row in rows:
                win.Put(noise(2999, row, turn), RIGHT, start + 3000 * row)
        for row in rows:
            require_equal(regions[row], noise(2999, row, turn), f"region {row}")
        for region in regions[turn::2]:
            win.Detach(region)
    with subject.epoch():
        try:
            win.Put(_ONE, RIGHT, start + 3000)
            win.Flush(RIGHT)
        except MPI.Exception as error:
            require_equal(error.Get_error_class(), MPI.ERR_RMA_RANGE, "the error class of a put after Detach")
        else:
            raise Failure("a put after Detach was accepted")


def checks(transport: Transport) -> Iterator[tuple[str, Callable[[], None]]]:
    """With their labels. To a transport that maps nothing, memory of all flavors is alike: two get every check."""
    basic = [every_operation_works_in_every_epoch, transfers_of_any_size_and_alignment_touch_only_their_own_bytes]
    every = [
        *basic,
        derived_datatypes_skip_their_holes,
        accumulates_agree_with_numpy_and_keep_their_order,
        concurrent_atomics_draw_each_ticket_once,
        an_exclusive_lock_excludes,
        neighbours_write_their_own_bytes_of_one_word,
        requests_and_local_flushes_free_their_buffers,
        a_notification_follows_its_data,
        *([threads_share_a_window] if MPI.Query_thread() == MPI.THREAD_MULTIPLE else []),
    ]
    allocated = [] if _lacks_atomics(transport) else basic  # its companion takes such memory
    shared = [] if transport.team.spans_hosts else allocated
    by_flavor = {"allocated": allocated, "created": every, "dynamic": [*every, regions_come_and_go], "shared": shared}
    for flavor, chosen in by_flavor.items():
        for check in chosen:
            yield f"{flavor} window: {check.__name__}", functools.partial(_run, check, transport, flavor)


def _run(check: Callable[[Subject], None], transport: Transport, flavor: str) -> None:
    subject = Subject(transport, flavor)
    check(subject)
    if not any(WORLD.allgather(subject.win.stats().get(transport.name, {}).get("operations"))):
        raise Failure(f"no operation went through {transport.name}")
    subject.win.Free()
