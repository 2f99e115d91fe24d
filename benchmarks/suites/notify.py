"""Notified access: a producer-consumer ping-pong between the first rank and the last.

A figure is the time of one message, or half a round trip. osc_rdma uses `Put_notify` and `Wait_notify`. The native
window puts the data, flushes, puts a flag and flushes, while its consumer polls the flag.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
from mpi4py import MPI
from numpy.testing import assert_array_equal
from numpy.typing import NDArray

import osc_rdma

from ..harness import Batch, Bench
from ..results import Case, size_name
from ..windows import NativeWin, idle

Step = Callable[[int], object]  # takes the number of the message


def by_notification(win: osc_rdma.Win, peer: int, message: NDArray[np.int64]) -> tuple[Step, Step]:
    def send(number: int) -> None:
        message[-1] = number
        win.Put_notify(message, peer)

    return send, partial(win.Wait_notify, 0)


def by_flag(
    win: MPI.Win, peer: int, message: NDArray[np.int64], memory: NDArray[np.int64], comm: MPI.Intracomm
) -> tuple[Step, Step]:
    flag, flag_at, words = message[-1:], message.nbytes, memory.data

    def send(number: int) -> None:
        message[-1] = number
        win.Put(message, peer)
        win.Flush(peer)
        win.Put(flag, peer, flag_at)
        win.Flush(peer)

    def receive(number: int) -> None:
        while words[-1] < number:
            comm.Iprobe()  # many native windows deliver only while their target is inside MPI
        win.Sync()

    return send, receive


@contextmanager
def ping_pong(window_class: type[MPI.Win], comm: MPI.Intracomm, flavor: str, nbytes: int) -> Iterator[Batch]:
    message, memory = np.ones(nbytes // 8, np.int64), np.zeros(nbytes // 8 + 1, np.int64)
    if flavor == "allocate":
        win = window_class.Allocate(memory.nbytes, comm=comm)
        memory = np.frombuffer(win.tomemory(), np.int64, len(memory))
        memory[:] = 0
    else:
        win = window_class.Create(memory, comm=comm)
    peer, sent = comm.size - 1 - comm.rank, 0
    if window_class is NativeWin:
        send, receive = by_flag(win, peer, message, memory, comm)
    else:
        win.Set_num_notify(1)
        send, receive = by_notification(win, peer, message)
    first, second = (send, receive) if comm.rank == 0 else (receive, send)

    def batch(count: int) -> None:
        nonlocal sent
        for number in range(sent + 1, sent + count + 1):
            first(number)
            second(number)
        sent += count

    plays = comm.rank in (0, comm.size - 1)
    win.Lock_all()
    yield batch if plays else idle
    win.Unlock_all()
    if plays:
        assert_array_equal(memory[:-1], message)
    win.Free()


def run(bench: Bench) -> None:
    for flavor in ("allocate", "create"):
        for size in bench.choose(full=[8, 64, 512, 4096, 65536], quick=[8, 4096]):
            case = Case(f"ping-pong, {flavor}", size_name(size), size, "bytes in a message")
            bench.compare(case, partial(ping_pong, comm=bench.comm, flavor=flavor, nbytes=size), per=2)
