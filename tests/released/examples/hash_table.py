"""A distributed hash table whose buckets grow during the run, in a dynamic window.

    mpiexec -n 4 python examples/hash_table.py

A writer reserves a slot with a fetch-and-add on the bucket's counter. Owners then replace each bucket that has become
too small (`Attach`, `Detach`), and the writers put their entries. A look-up needs nothing from the owner.
"""

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

import osc_rdma

Words = NDArray[np.int64]

BUCKETS = 16  # on each rank
ENTRY_BYTES = 16  # a key and a value
MISSING = -1


class HashTable:
    """Maps distinct 64-bit keys to 64-bit values. Every method but `lookup` is collective."""

    def __init__(self, window_class: type[MPI.Win], comm: MPI.Intracomm) -> None:
        self.comm = comm
        self.counters = window_class.Allocate(8 * BUCKETS, 8, comm=comm)
        self.store = window_class.Create_dynamic(comm=comm)
        self.counters.Lock_all()
        self.store.Lock_all()
        self.used = np.asarray(self.counters.tomemory()).view(np.int64)[:BUCKETS]
        self.used[:] = 0
        self.buckets = [np.zeros((4, 2), np.int64) for _ in range(BUCKETS)]
        for bucket in self.buckets:
            self.store.Attach(bucket)
        self._publish()

    def insert(self, entries: Words) -> None:
        """Add rows of (key, value)."""
        homes = [self._home(key) for key in entries[:, 0].tolist()]
        one, slots = np.ones(1, np.int64), np.zeros((len(entries), 1), np.int64)
        for (owner, index), slot in zip(homes, slots, strict=True):
            self.counters.Fetch_and_op(one, slot, owner, index)
        self.counters.Flush_all()
        self.comm.Barrier()
        self._grow()
        for (owner, index), slot, entry in zip(homes, slots[:, 0].tolist(), entries, strict=True):
            address, _ = self.directory[owner][index]
            self.store.Put(entry, owner, address + slot * ENTRY_BYTES)
        self.store.Flush_all()
        self.comm.Barrier()

    def lookup(self, key: int) -> int:
        """Return the key's value, or `MISSING`."""
        owner, index = self._home(key)
        address, used = self.directory[owner][index]
        entries = np.empty((used, 2), np.int64)
        self.store.Get(entries, owner, address)
        self.store.Flush(owner)
        found = entries[entries[:, 0] == key, 1]
        return int(found[0]) if found.size else MISSING

    def free(self) -> None:
        self.counters.Unlock_all()
        self.store.Unlock_all()
        self.comm.Barrier()
        for bucket in self.buckets:
            self.store.Detach(bucket)
        self.store.Free()
        self.counters.Free()

    def _home(self, key: int) -> tuple[int, int]:
        return divmod(key % (self.comm.size * BUCKETS), BUCKETS)

    def _grow(self) -> None:
        self.counters.Sync()
        self.store.Sync()
        for index, old in enumerate(self.buckets):
            if self.used[index] > len(old):
                self.buckets[index] = new = np.zeros((2 * self.used[index], 2), np.int64)
                new[: len(old)] = old
                self.store.Detach(old)
                self.store.Attach(new)
        self._publish()

    def _publish(self) -> None:
        """Tell every rank where each bucket is, and how many of its slots are taken."""
        self.counters.Sync()
        self.store.Sync()
        addresses = [MPI.Get_address(bucket) for bucket in self.buckets]
        self.directory = self.comm.allgather(list(zip(addresses, self.used.tolist(), strict=True)))


def workload() -> tuple[Words, Words]:
    """Return the entries to insert and the keys to look up, of which about half are present."""
    random = np.random.default_rng(1)
    entries = np.column_stack([random.permutation(40_000)[:20_000], random.integers(1 << 40, size=20_000)])
    return entries, random.integers(40_000, size=1000)


def run(window_class: type[MPI.Win], comm: MPI.Intracomm) -> list[int]:
    """Insert this rank's share of the entries in rounds, and return the answers to its share of the queries."""
    entries, queries = workload()
    table = HashTable(window_class, comm)
    for part in np.array_split(entries[comm.rank :: comm.size], 8):
        table.insert(part)
    answers = [table.lookup(key) for key in queries[comm.rank :: comm.size].tolist()]
    table.free()
    return answers


def check(answers: list[int], comm: MPI.Intracomm) -> None:
    entries, queries = workload()
    serial = np.full(40_000, MISSING)
    serial[entries[:, 0]] = entries[:, 1]
    np.testing.assert_array_equal(answers, serial[queries[comm.rank :: comm.size]])


if __name__ == "__main__":
    world = MPI.COMM_WORLD
    check(run(osc_rdma.Win, world), world)
    world.Barrier()
    if world.rank == 0:
        print(f"hash table: 20,000 inserts and 1,000 look-ups on {world.size} rank(s) match NumPy")
