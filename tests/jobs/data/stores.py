"""What a store costs in memory, and other libraries' samples."""

import multiprocessing

import numpy as np
from mpi4py import MPI
from support.process import MIB, status_bytes
from support.scenarios import play

from osc_rdma import Store
from osc_rdma._system import limits

WORLD = MPI.COMM_WORLD


def streams():
    """The host is said to have 50 MiB left once the samples are collected, which is less than they take."""
    Store.from_local([0]).free()
    row, before = np.ones(30, "f4"), status_bytes("VmRSS")
    limits.of_host = lambda: limits.MemoryLimit("the host's memory", 1 << 40, 50 * MIB)
    with Store.from_local({"x": row[n % 2 :], "y": n, "name": str(n)} for n in range(1_000_000)) as store:
        size = store._owners._relay._domain.memory.view.size
        assert 120 * MIB < size < 150 * MIB
        assert status_bytes("VmHWM") - before < size + 32 * MIB
        assert (store[-1]["name"], store[-1]["y"], store[-1]["x"].sum()) == ("999999", 999_999, 29)


def read_all(store, pipe):
    store.take(range(100))
    before = status_bytes("RssAnon")
    for first in range(0, len(store), 100):
        for number, sample in enumerate(store.__getitems__(range(first, first + 100)), first):
            assert sample == {"name": "x" * (number % 500), "more": {"tags": [number, None]}}
    pipe.send(status_bytes("RssAnon") - before)


def workers_stay_small():
    class Names:
        def __len__(self):
            return 100_000

        def __getitem__(self, number):
            return {"name": "x" * (number % 500), "more": {"tags": [number, None]}}

    with Store.from_dataset(Names()) as store:
        ours, theirs = multiprocessing.Pipe()
        worker = multiprocessing.get_context("fork").Process(target=read_all, args=(store, theirs))
        worker.start()
        theirs.close()
        assert ours.recv() < 2 * MIB
        worker.join()


def tensors():
    import pandas as pd
    import torch

    def sample(number):
        grid = torch.arange(6.0).reshape(2, 3) + number
        regular = {"x": grid, "y": number, "weight": 0.5, "name": "n" * number, "half": grid.bfloat16()}
        return regular | {"more": {"edges": grid.long().T, "id": grid[0, 0]}}

    with Store.from_dataset([sample(number) for number in range(4)]) as store:
        (batch,) = torch.utils.data.DataLoader(store, 4, num_workers=1)
    expected = torch.utils.data.default_collate([sample(number) for number in range(4)])
    assert batch.pop("name") == expected.pop("name")
    torch.testing.assert_close(batch, expected, rtol=0, atol=0)

    whole = torch.arange(float(MIB))
    given = [whole[:6].reshape(2, 3), whole[:8].reshape(2, 4), whole[5], whole[:0], whole[:3].clone().requires_grad_()]
    with Store.from_arrays({"tensor": given, "label": pd.Series(list("abcde")), "y": whole[:5]}) as store:
        assert store._owners._relay._domain.memory.view.size < 4096  # a view takes no more than its own elements
        batch = store.take(range(5))
    torch.testing.assert_close(batch["tensor"], given, rtol=0, atol=0)
    assert batch["tensor"][-1].requires_grad and batch["y"].values.tolist() == [0, 1, 2, 3, 4]
    with Store.from_arrays(pd.DataFrame({"y": [3, 4], "label": ["cat", "horse"]}, [9, 8])) as store:
        assert store[1] == {"y": 4, "label": "horse"}
    with Store.from_local([pd.Series([1, 2], ["a", "b"])]) as store:
        assert store[-1].to_dict() == {"a": 1, "b": 2}


def loads():
    Store.from_dataset(range(10)).free()


play(streams, workers_stay_small, tensors, loads)
