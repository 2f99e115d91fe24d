"""Store, with all ranks at work: random batches of small graphs, beside hand-written loops on a native window.

The loops have every advantage: each rank holds the whole index, one epoch stays open, and buffers are reused.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

import osc_rdma

from ..harness import Batch, Bench
from ..results import Case
from ..windows import NativeWin

Ids = NDArray[np.int64]
SAMPLES, BATCH = 20_000, 128  # the first for each rank
ROW_WORDS = np.array([4, 2, 1])  # of nodes, edges and the label; a word has 4 bytes


def lengths_of(ids: Ids) -> Ids:
    """A sample has 8 to 40 nodes, twice as many edges, and a label: 770 bytes on average."""
    nodes = 8 + ids * 7 % 33
    return np.stack([nodes, 2 * nodes, np.ones_like(nodes)], axis=1)


def shard(rank: int) -> list[tuple[NDArray[np.int32], ...]]:
    """Every word of a sample is its id."""
    ids = np.arange(rank * SAMPLES, (rank + 1) * SAMPLES)
    shapes = np.stack(np.broadcast_arrays(lengths_of(ids), ROW_WORDS), axis=2).tolist()
    return [tuple(np.full(shape, i, np.int32) for shape in fields) for i, fields in zip(ids, shapes, strict=True)]


class NativeLoops:
    def __init__(self, comm: MPI.Intracomm) -> None:
        words = np.concatenate([field.ravel() for sample in shard(comm.rank) for field in sample])
        self.win = NativeWin.Allocate(words.nbytes, 1, comm=comm)
        np.frombuffer(self.win.tomemory(), np.int32, len(words))[:] = words
        self.sizes = lengths_of(np.arange(comm.size * SAMPLES)) * ROW_WORDS * 4
        by_owner = self.sizes.reshape(comm.size, -1)
        self.places = (by_owner.cumsum(axis=1) - by_owner).reshape(self.sizes.shape)
        self.totals = self.sizes.sum(axis=1)
        self.buffers = [memoryview(bytearray(BATCH * int(self.totals.max()))) for _ in ROW_WORDS]
        self.win.Lock_all()
        comm.Barrier()

    def _get(self, buffer: memoryview, owners: list[int], places: Ids, sizes: Ids) -> NDArray[np.int32]:
        get, start = self.win.Get, 0
        for owner, place, end in zip(owners, places.tolist(), sizes.cumsum().tolist(), strict=True):
            get(buffer[start:end], owner, place)
            start = end
        return np.frombuffer(buffer[:start], np.int32)

    def by_field(self, ids: Ids) -> list[NDArray[np.int32]]:
        """What `take` gives: each field joined."""
        owners, places, sizes = (ids // SAMPLES).tolist(), self.places[ids].T, self.sizes[ids].T
        joined = [self._get(*each) for each in zip(self.buffers, [owners] * 3, places, sizes, strict=True)]
        self.win.Flush_all()
        return joined

    def by_sample(self, ids: Ids) -> NDArray[np.int32]:
        """Less than any call of Store's gives: the samples' bytes, with their fields still to be taken apart."""
        packed = self._get(self.buffers[0], (ids // SAMPLES).tolist(), self.places[ids, 0], self.totals[ids])
        self.win.Flush_all()
        return packed

    def as_samples(self, ids: Ids) -> list[tuple[NDArray[np.int32], ...]]:
        """What `__getitems__` gives."""
        packed, ends = self.by_sample(ids), (self.sizes[ids].cumsum() // 4).reshape(-1, 3)
        return [
            (packed[first:nodes].reshape(-1, 4), packed[nodes:edges].reshape(-1, 2), packed[edges:end].reshape(-1, 1))
            for first, (nodes, edges, end) in zip([0, *ends[:-1, 2].tolist()], ends.tolist(), strict=True)
        ]


# The store's method, the rival's, and the last word of each one's result.
CASES: dict[str, tuple[str, str, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "take, beside a Get for each field": ("take", "by_field", lambda r: r[2].values[-1, 0], lambda r: r[2][-1]),
    "take, beside only a Get for each sample": ("take", "by_sample", lambda r: r[2].values[-1, 0], lambda r: r[-1]),
    "__getitems__, beside a Get for each sample": ("__getitems__", "as_samples", *[lambda r: r[-1][2][0, 0]] * 2),
}


@contextmanager
def reading(window_class: type[MPI.Win], comm: MPI.Intracomm, name: str) -> Iterator[Batch]:
    is_native = window_class is NativeWin
    data = NativeLoops(comm) if is_native else osc_rdma.Store.from_local(shard(comm.rank), comm)
    read, last_word = getattr(data, CASES[name][is_native]), CASES[name][2 + is_native]
    batches = itertools.cycle(np.random.default_rng(comm.rank).integers(comm.size * SAMPLES, size=(1000, BATCH)))

    def batch(count: int) -> None:
        for ids in itertools.islice(batches, count):
            read(ids)

    yield batch
    ids = next(batches)
    assert last_word(read(ids)) == ids[-1]
    if is_native:
        data.win.Unlock_all()
    (data.win if is_native else data).free()


def run(bench: Bench) -> None:
    for name in CASES:
        bench.compare(Case(f"{BATCH} samples of 3 fields", name), partial(reading, comm=bench.comm, name=name))
