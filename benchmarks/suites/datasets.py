"""Data sets in a Store, beside Python lists and memory-mapped files: building, random batches, and the host's memory.

Each case names its rival, whose figure stands in the column of the native window.
"""

import ctypes
import importlib.util
import itertools
import multiprocessing
import pickle
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from mpi4py import MPI

import osc_rdma

from ..harness import Batch, Bench, meet, total
from ..results import NATIVE, OURS, Case
from ..windows import NativeWin

BATCH, WORKERS, STEPS = 64, 2, 100
LABELS = "cat", "horse", "goldfish"
ROW = np.ones(4, np.float32)
SAMPLES: dict[str, Callable[[int], Any]] = {
    "rows": lambda number: ROW,
    "dicts of an array, a number and a name": lambda number: {"x": ROW, "y": number, "name": LABELS[number % 3]},
}
PICKLED: dict[str, Callable[[int], Any]] = {
    "nested dicts": lambda number: {"y": number, "more": {"tags": [number, None]}},
    "nested dicts with an array": lambda number: {"y": number, "more": {"x": ROW}},
}


class Generated:
    def __init__(self, count: int, sample: Callable[[int], Any]) -> None:
        self.count, self.sample = count, sample

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, number: int) -> Any:
        return self.sample(number)


def picture(side: int, number: int) -> tuple[Any, str]:
    """From half to one and a half times that `side`, in each direction."""
    shape = side // 2 + number * 7 % side, side // 2 + number * 13 % side, 3
    return np.full(shape, number % 251, np.uint8), LABELS[number % 3]


class InList:
    """Each rank has all samples. They are copied out, like the others, since transforms may write them."""

    def __init__(self, dataset: Generated) -> None:
        self.samples = [dataset[number] for number in range(len(dataset))]

    def __getitems__(self, ids: list[int]) -> list[Any]:
        return [(pixels.copy(), label) for pixels, label in map(self.samples.__getitem__, ids)]


class InFiles:
    """Packed by hand, and in the page cache. The index is read for a whole batch, and no `np.memmap` slows a slice."""

    def __init__(self, dataset: Generated, folder: Path, comm: MPI.Intracomm) -> None:
        if comm.rank == 0:
            index, start = [], 0
            with open(folder / "data", "wb") as file:
                for pixels, label in map(dataset.sample, range(len(dataset))):
                    middle = start + file.write(pixels)
                    index.append((start, middle, start := middle + file.write(label.encode()), *pixels.shape))
            np.save(folder / "index.npy", np.reshape(index, (-1, 6)))
        meet(comm)
        self.data, self.index = np.asarray(np.memmap(folder / "data", mode="r")), np.load(folder / "index.npy", "r")

    def __getitems__(self, ids: list[int]) -> list[Any]:
        data, text = self.data, self.data.data
        return [
            (data[start:middle].reshape(shape).copy(), str(text[middle:end], "utf-8"))
            for start, middle, end, *shape in self.index[ids].tolist()
        ]


@contextmanager
def held(way: str, dataset: Generated, comm: MPI.Intracomm) -> Iterator[Any]:
    if way == "a store":
        with osc_rdma.Store.from_dataset(dataset, comm) as store:
            yield store
    elif way == "a list":
        yield InList(dataset)
    else:
        with tempfile.TemporaryDirectory() as folder:
            yield InFiles(dataset, Path(comm.bcast(folder)), comm)
            meet(comm)


@contextmanager
def reading(window_class: type[MPI.Win], comm: MPI.Intracomm, rival: str, dataset: Generated) -> Iterator[Batch]:
    batches = itertools.cycle(np.random.default_rng(comm.rank).integers(len(dataset), size=(1000, BATCH)).tolist())
    with held(rival if window_class is NativeWin else "a store", dataset, comm) as data:

        def batch(count: int) -> None:
            for ids in itertools.islice(batches, count):
                data.__getitems__(ids)

        read_all(data, len(dataset))
        yield batch
        ((pixels, label),) = data.__getitems__([len(dataset) - 1])
        assert np.array_equal(pixels, dataset[len(dataset) - 1][0]) and label == dataset[len(dataset) - 1][1]


def corners(samples: list[Any]) -> Any:
    return np.stack([pixels[:8, :8] for pixels, _ in samples]), [LABELS.index(label) for _, label in samples]


@contextmanager
def loading(window_class: type[MPI.Win], comm: MPI.Intracomm, rival: str, dataset: Generated) -> Iterator[Batch]:
    """As the example for PyTorch does, with a model that takes no time."""
    from torch.utils.data import DataLoader

    ids = np.random.default_rng(comm.rank).integers(len(dataset), size=(STEPS, BATCH)).tolist()
    with held(rival if window_class is NativeWin else "a store", dataset, comm) as data:
        loader = DataLoader(data, batch_sampler=ids, num_workers=WORKERS, collate_fn=corners, persistent_workers=True)

        def batch(count: int) -> None:
            for _ in range(count):
                assert [labels for _, labels in loader][-1] == [number % 3 for number in ids[-1]]

        yield batch
        loader = None  # which ends its workers


def read_all(data: Any, count: int) -> None:
    for first in range(0, count, BATCH):
        data.__getitems__(list(range(first, min(first + BATCH, count))))


def resident(way: str, dataset: Generated, comm: MPI.Intracomm) -> float:
    """The MiB of all ranks and workers, once each worker has read all samples. A page that several map counts once."""
    fork = multiprocessing.get_context("fork")
    barrier = fork.Barrier(WORKERS + 1)
    trim = ctypes.CDLL(None).malloc_trim  # freed memory must not count

    def work() -> None:
        read_all(data, len(dataset))
        trim(0)
        barrier.wait()
        barrier.wait()

    with held(way, dataset, comm) as data:
        trim(0)
        workers = [fork.Process(target=work) for _ in range(WORKERS)]
        for worker in workers:
            worker.start()
        barrier.wait()
        meet(comm)
        tables = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in ["self", *(each.pid for each in workers)])
        kib = total(comm, sum(int(table.partition("\nPss:")[2].split()[0]) for table in tables))
        barrier.wait()
        for worker in workers:
            worker.join()
    return kib / 1024


@contextmanager
def building(window_class: type[MPI.Win], rival: Callable[[], Any], make: Callable[[], Any]) -> Iterator[Batch]:
    def batch(count: int) -> float:
        seconds = 0.0
        for _ in range(count):
            begin = time.perf_counter()
            result = rival() if window_class is NativeWin else make()
            seconds += time.perf_counter() - begin
            if window_class is not NativeWin:
                result.free()
            del result
        return seconds

    yield batch


def compare_building(bench: Bench, count: int) -> None:
    def compare(name: str, rival: Callable[[], Any], make: Callable[..., Any], given: Callable[[], Any]) -> None:
        trial = partial(building, rival=rival, make=lambda: make(given(), bench.comm))
        bench.compare(
            Case(f"building from {count:,} samples a rank", name), trial, count=max(10_000 // count, 1), repeats=5
        )

    def pickled(sample: Callable[[int], Any]) -> bytes:
        return b"".join([pickle.dumps(each, 5) for each in map(sample, range(count))])

    for name, sample in (SAMPLES | PICKLED if count <= 100_000 else SAMPLES).items():
        given = partial(map, sample, range(count))
        compare(
            f"from_local of {name}, beside joined pickles", partial(pickled, sample), osc_rdma.Store.from_local, given
        )
    dataset = Generated(count * bench.comm.size, partial(picture, 4))
    share = Generated(count, dataset.sample)
    compare(
        "from_dataset, beside a list of the share", partial(InList, share), osc_rdma.Store.from_dataset, lambda: dataset
    )
    offsets = np.cumsum([0, *np.arange(count) % 41])
    y, tokens = np.arange(count), np.ones(offsets[-1], np.int32)
    columns = {"y": y, "tokens": (tokens, offsets)}
    compare(
        "from_arrays, beside copies",
        lambda: [*map(np.copy, (y, tokens, offsets))],
        osc_rdma.Store.from_arrays,
        lambda: columns,
    )


def run(bench: Bench) -> None:
    comm, scale = bench.comm, bench.choose(full=1, quick=20)
    for side, count in [(16, 200_000 // scale), (256, 1500 // scale)]:
        dataset, group = Generated(count, partial(picture, side)), f"{count:,} pictures of about {side} by {side}"
        if bench.wants(Case(group, "the host's memory")):
            ways = "a store", "files", "a list"
            costs = {
                way: -resident(way, Generated(1, dataset.sample), comm) + resident(way, dataset, comm) for way in ways
            }
            for rival in ways[1:]:
                case = Case(group, f"the host's memory with {WORKERS} workers a rank, beside {rival}", unit="MiB")
                bench.record(case, {NATIVE: costs[rival], OURS: costs["a store"]})
        for rival in ("files", "a list"):
            trial = partial(reading, comm=comm, rival=rival, dataset=dataset)
            bench.compare(Case(group, f"a random batch of {BATCH}, beside {rival}"), trial)
            if importlib.util.find_spec("torch"):
                case = Case(group, f"such a batch through a DataLoader, beside {rival}")
                bench.compare(case, partial(loading, comm=comm, rival=rival, dataset=dataset), count=1, per=STEPS)
    for count in (1000, 100_000 // scale, 1_000_000 // scale):
        compare_building(bench, count)
