"""GlobalDict, with all ranks at work: counting beside Alltoallv, and single keys beside Redis and a Manager's dict.

Each count begins with an empty table, and ours includes making and freeing the dict. The two servers are started here,
for this job alone, and only where it is on one host.
"""

import itertools
import multiprocessing
import secrets
import shutil
import socket
import subprocess
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

import osc_rdma

from ..harness import Batch, Bench, Skip, meet
from ..results import Case
from ..windows import NativeWin

VOCABULARY, KEYS, VALUE = 200_000, 10_000, bytes(100)
Numbers = NDArray[np.int64]


def zipf(count: int, rank: int) -> Numbers:
    """The n-th commonest occurs 1/n times as often as the first, as words do."""
    weights = 1 / np.arange(1, VOCABULARY + 1)
    return np.random.default_rng(rank).choice(VOCABULARY, count, p=weights / weights.sum())


def words(count: int, rank: int) -> list[str]:
    letters = str.maketrans("0123456789", "etaoinshrd")
    return " ".join(map(str, (37 * zipf(count, rank)).tolist())).translate(letters).split()


def exchanged(parts: list[NDArray[Any]], comm: MPI.Intracomm) -> NDArray[Any]:
    sent, coming = np.array([len(part) for part in parts]), np.empty(comm.size, np.int64)
    comm.Alltoall(sent, coming)
    received = np.empty(coming.sum(), parts[0].dtype)
    comm.Alltoallv([np.concatenate(parts), sent], [received, coming])
    return received


def words_by_messages(keys: list[str], comm: MPI.Intracomm) -> int:
    local, size, table = Counter(keys), comm.size, {}
    parts: list[list[str]] = [[] for _ in range(size)]
    for word in local:
        parts[zlib.crc32(word.encode()) % size].append(word)
    text = exchanged([np.frombuffer(" ".join([*part, ""]).encode(), np.uint8) for part in parts], comm)
    counts = exchanged([np.fromiter(map(local.__getitem__, part), np.int64, len(part)) for part in parts], comm)
    for word, count in zip(text.tobytes().decode().split(), counts.tolist(), strict=True):
        table[word] = table.get(word, 0) + count
    return len(table)


def integers_by_messages(keys: Numbers, comm: MPI.Intracomm) -> int:
    distinct, counts = np.unique(keys, return_counts=True)
    owners = distinct % comm.size
    order, ends = np.argsort(owners, kind="stable"), np.bincount(owners, minlength=comm.size).cumsum()[:-1]
    distinct, counts = (exchanged(np.split(each[order], ends), comm) for each in (distinct, counts))
    return len(np.bincount(np.unique(distinct, return_inverse=True)[1], counts))


def by_dict(keys: Any, comm: MPI.Intracomm) -> int:
    with osc_rdma.GlobalDict(comm, value_dtype=np.int64) as counts:
        counts.accumulate(keys, 1)
        counts.sync()
        return len(counts) if comm.rank == 0 else 0


@contextmanager
def counting(window_class: type[MPI.Win], comm: MPI.Intracomm, keys: Any, rival: Callable[..., int]) -> Iterator[Batch]:
    """Each way returns its share of the number of distinct keys."""
    way = rival if window_class is NativeWin else by_dict

    def batch(count: int) -> None:
        for _ in range(count):
            way(keys, comm)

    yield batch
    assert comm.allreduce(way(keys, comm)) == len(set().union(*comm.allgather(set(keys))))


def redis_client(comm: MPI.Intracomm, stack: ExitStack) -> Any:
    if not (shutil.which("redis-server") and find_spec("redis")):
        raise Skip("needs redis-server, and the package redis")
    import redis

    port, password = 0, secrets.token_hex()
    if comm.rank == 0:
        with socket.create_server(("127.0.0.1", 0)) as unused:
            port = unused.getsockname()[1]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        server = stack.enter_context(subprocess.Popen(["redis-server", "-"], **pipes))
        stack.callback(server.terminate)
        with server.stdin:
            server.stdin.write(f'bind 127.0.0.1\nport {port}\nrequirepass {password}\nsave ""\n')
        assert any("Ready to accept connections" in line for line in server.stdout), "redis-server has not started"
    port, password = comm.bcast((port, password))
    return stack.enter_context(redis.Redis("127.0.0.1", port, password=password))


def manager_dict(comm: MPI.Intracomm, stack: ExitStack) -> Any:
    process = multiprocessing.current_process()
    process.authkey = comm.bcast(bytes(process.authkey))
    shared = stack.enter_context(multiprocessing.get_context("spawn").Manager()).dict() if comm.rank == 0 else None
    copy = comm.bcast(shared)
    meet(comm)  # the dict lives only as long as some proxy does
    return copy


@contextmanager
def single_keys(
    window_class: type[MPI.Win], comm: MPI.Intracomm, rival: Callable[..., Any], sets: bool
) -> Iterator[Batch]:
    if window_class is NativeWin and spans_hosts(comm):
        raise Skip("its server is for one host")
    with ExitStack() as stack:
        table = rival(comm, stack) if window_class is NativeWin else stack.enter_context(osc_rdma.GlobalDict(comm))
        names = [f"key {number}" for number in np.random.default_rng(comm.rank).permutation(KEYS)]
        (getattr(table, "mset", None) or table.update)(dict.fromkeys(names, VALUE))
        keys = itertools.cycle(names)

        def get_batch(count: int) -> None:
            for key in itertools.islice(keys, count):
                table[key]

        def set_batch(count: int) -> None:
            for key in itertools.islice(keys, count):
                table[key] = VALUE

        yield set_batch if sets else get_batch
        assert table[names[0]] == VALUE
        meet(comm)


def spans_hosts(comm: MPI.Intracomm) -> bool:
    host = comm.Split_type(MPI.COMM_TYPE_SHARED)
    neighbours = host.size
    host.Free()
    return neighbours < comm.size


def run(bench: Bench) -> None:
    comm = bench.comm
    for name, make, rival in (("words", words, words_by_messages), ("integers", zipf, integers_by_messages)):
        for count in bench.choose(full=(10_000, 1_000_000), quick=(100_000,)):
            if bench.wants(case := Case(f"counting {name}, beside Alltoallv", f"{count:,} a rank")):
                bench.compare(case, partial(counting, comm=comm, keys=make(count, comm.rank), rival=rival))
    for (name, rival), sets in itertools.product((("Redis", redis_client), ("a Manager", manager_dict)), (False, True)):
        case = Case(f"one key, {len(VALUE)} bytes, beside {name}", "set" if sets else "get")
        bench.compare(case, partial(single_keys, comm=comm, rival=rival, sets=sets))
