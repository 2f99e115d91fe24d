"""Worker processes read a store and an array. A spawned one imports this file again, and with it mpi4py."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import threading
import time

import numpy as np
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.process import Usage
from support.samples import assert_joined, assert_same, graph
from support.scenarios import play

from osc_rdma import GlobalArray, Store

WORLD = MPI.COMM_WORLD
COUNT = 150
WHOLE = np.arange(900 * 700).reshape(900, 700)


@contextlib.contextmanager
def data():
    """Among three ranks, the second owns no sample."""
    owners = [rank for rank in range(WORLD.size) if (rank, WORLD.size) != (1, 3)]
    shard = dict(zip(owners, np.array_split(range(COUNT), len(owners)), strict=True)).get(WORLD.rank, [])
    with Store.from_local([graph(int(number)) for number in shard]) as store:
        with GlobalArray(WHOLE.shape, int, grid=(1, 0), ghosts=1) as array:
            array.local[...] = WHOLE[array.local_slices]
            array.sync()
            yield store, array


@contextlib.contextmanager
def raising(kind, text):
    try:
        yield
    except kind as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__} was raised")


def start(method, work, *arguments):
    """The worker gets the other end of a pipe as its first argument."""
    ours, theirs = multiprocessing.Pipe()
    worker = multiprocessing.get_context(method).Process(target=work, args=(theirs, *arguments), daemon=True)
    worker.start()
    theirs.close()
    return worker, ours


def join(worker):
    worker.join()
    assert worker.exitcode == 0


def check(store, reader):
    ids = np.random.default_rng(os.getpid()).integers(COUNT, size=300)
    assert len(store) == COUNT
    assert_joined(store.take(ids), [graph(int(number)) for number in ids])
    assert_joined(store.take_async([149] * 50).wait(), [graph(149)] * 50)  # more than one request holds
    assert_same(store[-1], graph(COUNT - 1))
    for index in (np.s_[:], np.s_[::-3, 5::2], np.s_[899, -1], ids, (ids, ids[::-1]), WHOLE % 7 == 0):
        assert_array_equal(reader[index], WHOLE[index], strict=True)
    assert_array_equal(reader.__getitems__([5, 0]), WHOLE[[5, 0]])


def read_until_freed(pipe, store, reader, method):
    assert method == "fork" or not MPI.Is_initialized()
    check(store, reader)
    if (child := os.fork()) == 0:  # whose own link must leave ours alone
        os._exit(int(store[3]["label"]) - 3)
    assert os.waitpid(child, 0)[1] == 0
    with raising(TypeError, "item assignment"):
        reader[0] = 1
    with raising(RuntimeError, "can only read"):
        store.free()
    with raising(IndexError, "out of bounds"):
        store[COUNT]
    pipe.send("read")
    pipe.recv()
    assert reader[0, -1] == -1
    pipe.send("read again")
    pipe.recv()
    for use in (lambda: store[0], lambda: store.take([1]), lambda: reader[0]):
        with raising(RuntimeError, "has been freed"):
            use()


def reading(*methods):
    with data() as (store, array):
        workers = [start(method, read_until_freed, store, array.reader(), method) for method in methods]
        for _, pipe in workers:
            pipe.recv()
        assert "MPI4PY_RC_INITIALIZE" not in subprocess.check_output(["env"], text=True)
        array.sync()
        array[0, -1] = -1
        with array.lock() if WORLD.rank == 0 else contextlib.nullcontext(), raising(MPI.Exception, "an epoch"):
            array.free()  # which is refused, so the workers go on
        for _, pipe in workers:
            pipe.send("changed")
            pipe.recv()
    for worker, pipe in workers:
        pipe.send("freed")
        join(worker)


def read_for_ever(pipe, store, reader):
    """Whatever it gets is right, until it gets the error."""
    pipe.send(None)
    with raising(RuntimeError, "has been freed"):
        while True:
            assert_array_equal(store.take(range(COUNT))["label"].values, range(COUNT))
            assert_array_equal(reader[::2], WHOLE[::2])


def killed():
    """In the middle of a read. One that is stopped there holds up nobody either."""
    with data() as (store, array):
        for turn in range(8):
            worker, pipe = start("fork", read_for_ever, store, array.reader())
            pipe.recv()
            time.sleep(0.003 * turn)
            worker.kill()
            worker.join()
            if turn == 1:
                before = Usage.now()
        stopped, pipe = start("fork", read_for_ever, store, array.reader())
        pipe.recv()
        time.sleep(0.02)
        os.kill(stopped.pid, signal.SIGSTOP)
        check(store, array.reader())
    assert [thread.name for thread in threading.enumerate() if "relay" in thread.name] == []
    os.kill(stopped.pid, signal.SIGCONT)
    join(stopped)
    assert before.growth().descriptors < 8


def freed_meanwhile():
    for turn in range(6):
        with data() as (store, array):
            worker, pipe = start("fork", read_for_ever, store, array.reader())
            pipe.recv()
            time.sleep(0.002 * turn)
        with GlobalArray(WHOLE.shape, int) as other:  # which may get the same memory
            other.local[...] = -1
            join(worker)


def inherited():
    """The parent's read is none of the child's business."""

    def wait(pipe):
        with raising(MPI.Exception, "a forked child"):
            pending.wait()

    with data() as (_, array):
        pending = array.reader().take_async(0)
        join(start("fork", wait)[0])
        assert_array_equal(pending.wait(), WHOLE[0])


def without_mpi():
    program = """if True:
        import pickle, sys
        from osc_rdma import Store
        store, reader = pickle.load(sys.stdin.buffer)
        assert isinstance(store, Store) and store[149]["label"] == 149 and reader[1, -1] == 1399
        assert "mpi4py.MPI" not in sys.modules
        maps = [line.split()[1] for line in open("/proc/self/maps") if "memfd:osc_rdma" in line]
        assert maps and set(maps) == {"r--s"}, maps
    """
    with data() as (store, array):
        subprocess.run([sys.executable, "-c", program], input=pickle.dumps((store, array.reader())), check=True)


def read_all(pipe, store):
    try:
        pipe.send(store.take(range(COUNT))["label"].values.tolist() == list(range(COUNT)))
    except RuntimeError as error:
        pipe.send(str(error))


def single_threaded(outcome):
    assert MPI.Query_thread() == MPI.THREAD_SINGLE
    with data() as (store, _):
        worker, pipe = start("fork", read_all, store)
        answer = pipe.recv()
        assert answer is True if outcome == "works" else "THREAD_MULTIPLE" in answer, answer
        join(worker)


def malformed():
    """The relay answers nothing but the key, and nothing outside the data."""

    def answer(secret, orders, size):
        with socket.socket(socket.AF_UNIX) as connection, contextlib.suppress(ConnectionError):
            connection.connect(key.address)
            connection.sendall(secret + struct.pack(f"{3 + len(orders)}q", 2, 8 * len(orders), size, *orders))
            connection.shutdown(socket.SHUT_WR)
            return connection.makefile("rb").read()[24:]
        return b""

    with Store.from_local([np.arange(4, dtype="u1")]) as store:
        key = pickle.loads(pickle.dumps(store))._owners._key
        assert answer(key.secret, [1, 1, 1, 2, 1, 0], 2) == b"\1\2"
        assert answer(bytes(16), [1, 1, 1, 2, 1, 0], 2) == b""
        for orders, size, text in [
            ([1, 1, 3, 2, 1, 0], 2, b"lie outside"),
            ([1, 1, 0, 1, 2, -1], 2, b"lie outside"),
            ([1, 1, 0, 1, 4, 1 << 62], 4, b"malformed"),
            ([WORLD.size, 1, 0, 1, 1, 0], 1, b"malformed"),
            ([1, 2, 0, 1, 1, 0], 1, b"malformed"),
            ([1, 1, 0, 4, 1, 0], 2, b"malformed"),
            ([1, 1, 0, 1, 1, 0], 2, b"name 1 bytes"),
            ([], 1 << 40, b"cannot have"),
        ]:
            assert text in answer(key.secret, orders, size), orders


def data_loader(method):
    import torch

    with data() as (store, array):
        workers = 2 if method == "fork" else 1  # each spawned one imports PyTorch
        options = {"num_workers": workers, "multiprocessing_context": method, "shuffle": True, "batch_size": 16}
        seen = []
        for samples in torch.utils.data.DataLoader(store, collate_fn=list, **options):
            for sample in samples:
                assert_same(sample, graph(int(sample["label"])))
                seen.append(int(sample["label"]))
        assert sorted(seen) == list(range(COUNT))
        rows = torch.cat(list(torch.utils.data.DataLoader(array.reader(), **options))).numpy()
        assert_array_equal(rows[np.argsort(rows[:, 0])], WHOLE)


if __name__ == "__main__":
    play(reading, killed, freed_meanwhile, inherited, without_mpi, single_threaded, malformed, data_loader)
