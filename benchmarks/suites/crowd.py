"""Every rank is origin and target at once.

A figure is the slowest rank's time for one of its operations. "ring" goes to the next rank, "random" to any other, and
"hot" to rank 0. In a stream of additions and in a fence with puts to all, each addition or put is one operation.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from ..harness import Batch, Bench, Trial, meet, total
from ..results import Case

FLAVORS = ("allocate", "create")
WORDS = 1 << 18
SPOTS = 256  # random places, which each rank visits in turn


class Crowd:
    """A window of 64-bit zeros on every rank. Making it is collective, and so are `fill` and `settled`."""

    def __init__(self, window_class: type[MPI.Win], comm: MPI.Intracomm, flavor: str) -> None:
        self.window_class, self.comm, self.flavor = window_class, comm, flavor
        self.rank, self.size = comm.rank, comm.size
        self.left, self.right = (self.rank - 1) % self.size, (self.rank + 1) % self.size
        self.neighbours = sorted({self.left, self.right})
        self.spots = self.spots_of(self.rank)
        self.win = self.new_window(np.empty(WORDS, np.int64))
        self.memory = np.frombuffer(self.win.tomemory(), np.int64)
        self.fill(0)

    def new_window(self, like: NDArray[np.int64]) -> MPI.Win:
        if self.flavor == "allocate":
            return self.window_class.Allocate(like.nbytes, like.itemsize, comm=self.comm)
        return self.window_class.Create(like, like.itemsize, comm=self.comm)

    def spots_of(self, rank: int) -> list[tuple[int, int]]:
        """Each is another rank, and a displacement there."""
        random = np.random.default_rng(rank)
        others = (rank + random.integers(1, self.size, SPOTS)) % self.size
        return list(zip(others.tolist(), random.integers(0, WORDS, SPOTS).tolist(), strict=True))

    def fill(self, values: int | NDArray[np.int64]) -> None:
        self.win.Lock(self.rank)
        self.memory[:] = values
        self.win.Unlock(self.rank)
        meet(self.comm)

    def settled(self) -> NDArray[np.int64]:
        """This rank's memory, once all have ended their epochs."""
        meet(self.comm)
        self.win.Lock(self.rank)
        values = self.memory.copy()
        self.win.Unlock(self.rank)
        return values

    @contextmanager
    def epoch(self) -> Iterator[None]:
        self.win.Lock_all()
        yield
        self.win.Unlock_all()


def check(is_right: object) -> None:
    if not is_right:
        raise AssertionError("wrong data")


@contextmanager
def ring_put(crowd: Crowd, words: int) -> Iterator[Batch]:
    win, right, data = crowd.win, crowd.right, np.full(words, crowd.rank + 1)

    def batch(count: int) -> None:
        for _ in range(count):
            win.Put(data, right, 0)
            win.Flush(right)

    with crowd.epoch():
        yield batch
    check((crowd.settled()[:words] == crowd.left + 1).all())


@contextmanager
def random_get(crowd: Crowd) -> Iterator[Batch]:
    win, spots, found = crowd.win, crowd.spots, np.zeros(1, np.int64)
    crowd.fill(crowd.rank * WORDS + np.arange(WORDS))

    def batch(count: int) -> None:
        for turn in range(count):
            other, place = spots[turn % SPOTS]
            win.Get(found, other, place)
            win.Flush(other)
        check(found[0] == other * WORDS + place)

    with crowd.epoch():
        yield batch


@contextmanager
def random_swap(crowd: Crowd) -> Iterator[Batch]:
    win, spots, won = crowd.win, crowd.spots, 0
    one, zero, old = np.ones(1, np.int64), np.zeros(1, np.int64), np.zeros(1, np.int64)

    def batch(count: int) -> None:
        nonlocal won
        for turn in range(count):
            other, place = spots[turn % SPOTS]
            win.Compare_and_swap(one, zero, old, other, place)
            win.Flush(other)
            if not old:
                won += 1

    with crowd.epoch():
        yield batch
    check(total(crowd.comm, crowd.settled().sum()) == total(crowd.comm, won) > 0)


@contextmanager
def random_additions(crowd: Crowd) -> Iterator[Batch]:
    win, spots, one, turns = crowd.win, crowd.spots, np.ones(1, np.int64), 0

    def batch(count: int) -> None:
        nonlocal turns
        turns += count
        for _ in range(count):
            for other, place in spots:
                win.Accumulate(one, other, place)
            win.Flush_all()

    with crowd.epoch():
        yield batch
    places = [place for rank in range(crowd.size) for other, place in crowd.spots_of(rank) if other == crowd.rank]
    check((crowd.settled() == turns * np.bincount(places, minlength=WORDS)).all())


@contextmanager
def hot_counter(crowd: Crowd) -> Iterator[Batch]:
    win, one, old, turns = crowd.win, np.ones(1, np.int64), np.zeros(1, np.int64), 0

    def batch(count: int) -> None:
        nonlocal turns
        turns += count
        for _ in range(count):
            win.Fetch_and_op(one, old, 0, 0)
            win.Flush(0)

    with crowd.epoch():
        yield batch
    check(crowd.settled()[0] == (0 if crowd.rank else turns * crowd.size))


@contextmanager
def hot_add(crowd: Crowd, words: int) -> Iterator[Batch]:
    win, ones, turns = crowd.win, np.ones(words, np.int64), 0

    def batch(count: int) -> None:
        nonlocal turns
        turns += count
        for _ in range(count):
            win.Accumulate(ones, 0, 0)
            win.Flush(0)

    with crowd.epoch():
        yield batch
    check((crowd.settled()[:words] == (0 if crowd.rank else turns * crowd.size)).all())


@contextmanager
def hot_get(crowd: Crowd, words: int) -> Iterator[Batch]:
    win, found = crowd.win, np.zeros(words, np.int64)
    crowd.fill(crowd.rank + 1)

    def batch(count: int) -> None:
        for _ in range(count):
            win.Get(found, 0, 0)
            win.Flush(0)

    with crowd.epoch():
        yield batch
    check((found == 1).all())


@contextmanager
def locked_increment(crowd: Crowd, is_hot: bool) -> Iterator[Batch]:
    win, value, turns = crowd.win, np.zeros(1, np.int64), 0
    targets = [0 if is_hot else other for other, _ in crowd.spots]

    def batch(count: int) -> None:
        nonlocal turns
        turns += count
        for turn in range(count):
            other = targets[turn % SPOTS]
            win.Lock(other)
            win.Get(value, other, 0)
            win.Flush(other)
            value[0] += 1
            win.Put(value, other, 0)
            win.Unlock(other)

    yield batch
    check(total(crowd.comm, crowd.settled()[0]) == turns * crowd.size)


@contextmanager
def hot_readers(crowd: Crowd) -> Iterator[Batch]:
    win, found = crowd.win, np.zeros(8, np.int64)
    crowd.fill(crowd.rank + 1)

    def batch(count: int) -> None:
        for _ in range(count):
            win.Lock(0, MPI.LOCK_SHARED)
            win.Get(found, 0, 0)
            win.Unlock(0)

    yield batch
    check((found == 1).all())


@contextmanager
def lock_all_put(crowd: Crowd) -> Iterator[Batch]:
    win, right, data = crowd.win, crowd.right, np.full(1, crowd.rank + 1)

    def batch(count: int) -> None:
        for _ in range(count):
            win.Lock_all()
            win.Put(data, right, 0)
            win.Unlock_all()

    yield batch
    check(crowd.settled()[0] == crowd.left + 1)


def check_blocks(crowd: Crowd, origins: Sequence[int], words: int) -> None:
    values = crowd.settled()
    check(all((values[origin * words :][:words] == origin + 1).all() for origin in origins))


@contextmanager
def fence_puts(crowd: Crowd, to_all: bool, words: int) -> Iterator[Batch]:
    words = min(words, WORDS // crowd.size)
    win, data, place = crowd.win, np.full(words, crowd.rank + 1), crowd.rank * words
    targets = [(crowd.rank + step) % crowd.size for step in range(1, crowd.size)] if to_all else crowd.neighbours

    def batch(count: int) -> None:
        for _ in range(count):
            for other in targets:
                win.Put(data, other, place)
            win.Fence()

    win.Fence()
    yield batch
    win.Fence(MPI.MODE_NOSUCCEED)
    check_blocks(crowd, targets, words)


@contextmanager
def pscw_ring(crowd: Crowd, words: int) -> Iterator[Batch]:
    words = min(words, WORDS // crowd.size)
    win, neighbours, data, place = crowd.win, crowd.neighbours, np.full(words, crowd.rank + 1), crowd.rank * words
    everyone = crowd.comm.Get_group()
    group = everyone.Incl(neighbours)

    def batch(count: int) -> None:
        for _ in range(count):
            win.Post(group)
            win.Start(group)
            for other in neighbours:
                win.Put(data, other, place)
            win.Complete()
            win.Wait()

    yield batch
    group.Free()
    everyone.Free()
    check_blocks(crowd, neighbours, words)


@contextmanager
def create_and_free(crowd: Crowd) -> Iterator[Batch]:
    like = np.zeros(512, np.int64)

    def batch(count: int) -> None:
        for _ in range(count):
            crowd.new_window(like).Free()

    yield batch
    win = crowd.new_window(like)
    win.Fence()
    win.Put(np.full(1, crowd.rank + 1), crowd.right, 0)
    win.Fence(MPI.MODE_NOSUCCEED)
    check(np.frombuffer(win.tomemory(), np.int64)[0] == crowd.left + 1)
    win.Free()


@dataclass(frozen=True)
class Pattern:
    """Each turn of the batch that `start` yields holds `operations`."""

    name: str
    start: Callable[[Crowd], AbstractContextManager[Batch]]
    operations: int = 1

    def trial(self, comm: MPI.Intracomm, flavor: str) -> Trial:
        @contextmanager
        def trial(window_class: type[MPI.Win]) -> Iterator[Batch]:
            crowd = Crowd(window_class, comm, flavor)
            with self.start(crowd) as batch:
                yield batch
            crowd.win.Free()

        return trial


def patterns(ranks: int) -> list[Pattern]:
    return [
        Pattern("ring put, 8 B", partial(ring_put, words=1)),
        Pattern("ring put, 1 MiB", partial(ring_put, words=1 << 17)),
        Pattern("random get", random_get),
        Pattern("random swap", random_swap),
        Pattern("random additions", random_additions, SPOTS),
        Pattern("random lock", partial(locked_increment, is_hot=False)),
        Pattern("hot counter", hot_counter),
        Pattern("hot add, 64 KiB", partial(hot_add, words=1 << 13)),
        Pattern("hot get, 1 MiB", partial(hot_get, words=1 << 17)),
        Pattern("hot lock", partial(locked_increment, is_hot=True)),
        Pattern("hot readers", hot_readers),
        Pattern("Lock_all and a put", lock_all_put),
        Pattern("Fence, 1 KiB to neighbours", partial(fence_puts, to_all=False, words=128)),
        Pattern("Fence, 8 KiB to all", partial(fence_puts, to_all=True, words=1024), ranks - 1),
        Pattern("Post and Start, 1 KiB to neighbours", partial(pscw_ring, words=128)),
        Pattern("create and free", create_and_free),
    ]


def run(bench: Bench) -> None:
    for flavor in FLAVORS:
        for pattern in patterns(bench.comm.size):
            bench.compare(Case(flavor, pattern.name), pattern.trial(bench.comm, flavor), per=pattern.operations)
