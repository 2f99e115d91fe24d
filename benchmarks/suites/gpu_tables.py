"""Tables and batches of tensors, beside PyTorch on a private copy. It needs PyTorch, and uses a GPU if that has one.

The first rank works, since ranks that share a GPU take turns on it. A figure includes the wait for the stream.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from mpi4py import MPI

import osc_rdma

from ..harness import Batch, Bench
from ..results import Case
from ..windows import NativeWin, idle

WIDTH = 128  # 512 bytes


def batches(step: Callable[[], object], ids: Any, comm: MPI.Intracomm) -> Batch:
    import torch

    def batch(count: int) -> None:
        for _ in range(count):
            step()
            if ids.is_cuda:
                torch.cuda.current_stream().synchronize()

    return batch if comm.rank == 0 else idle


@contextmanager
def taking(window_class: type[MPI.Win], comm: MPI.Intracomm, whole: Any, ids: Any) -> Iterator[Batch]:
    with osc_rdma.GlobalArray(whole.shape, whole.dtype, comm, like=whole) as table:
        table.local = whole[table.local_slice]
        table.sync()
        take = partial(whole.index_select, 0, ids) if window_class is NativeWin else partial(table.take, ids)
        yield batches(take, ids, comm)
        assert take().equal(whole[ids])


@contextmanager
def adding(window_class: type[MPI.Win], comm: MPI.Intracomm, whole: Any, ids: Any) -> Iterator[Batch]:
    ones, private = whole.new_ones(len(ids), WIDTH), whole.new_zeros(whole.shape)
    with osc_rdma.GlobalArray(whole.shape, whole.dtype, comm, like=whole) as table:
        is_native = window_class is NativeWin
        add = partial(private.index_add_, 0, ids, ones) if is_native else partial(table.accumulate, ids, ones)
        yield batches(add, ids, comm)
        if comm.rank == 0 and not is_native:
            before = table[...]
            add()
            assert table[...].equal(before.index_add_(0, ids, ones))


@contextmanager
def loading(window_class: type[MPI.Win], comm: MPI.Intracomm, whole: Any, ids: Any) -> Iterator[Batch]:
    import torch

    rows, numbers = whole.cpu().numpy(), ids.cpu().numpy()
    with osc_rdma.Store.from_arrays({"rows": np.array_split(rows, comm.size)[comm.rank]}, comm) as store:

        def load() -> Any:
            if window_class is NativeWin:
                return torch.from_numpy(store.take(numbers)["rows"].values).to(ids.device)
            return store.take(numbers, like=ids)["rows"].values

        yield batches(load, ids, comm)
        assert load().view(-1, WIDTH).equal(whole[ids])


def run(bench: Bench) -> None:
    import torch

    comm, gpus = bench.comm, torch.cuda.device_count()
    device = torch.device(f"cuda:{comm.rank % gpus}" if gpus else "cpu")
    if gpus:
        torch.cuda.set_device(device)
    torch.manual_seed(1)
    whole = torch.rand(bench.choose(full=1 << 19, quick=1 << 12), WIDTH).to(device)
    rivals = {taking: "take, beside index_select", adding: "accumulate, beside index_add_"}
    for trial, title in (rivals | {loading: "Store.take(like=), beside take and a copy"}).items():
        for count in bench.choose(full=(64, 4096, 65536), quick=(1024,)):
            case = Case(f"{title}, on {device.type}", f"{count:,} rows of 512 B", nbytes=4 * WIDTH * count)
            bench.compare(
                case, partial(trial, comm=comm, whole=whole, ids=torch.randint(len(whole), (count,)).to(device))
            )
