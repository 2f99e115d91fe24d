"""Rank 0 writes an element and the last rank then reads it, ordered by each of mpi4py's means in turn.

    orders.py (all | ends)

With `ends`, only those two have the array, and rank 0 has another with the ranks between them.
"""

import sys
import threading

import numpy as np
from mpi4py import MPI
from mpi4py.util import pkl5
from support.reporting import finish

import osc_rdma

world = MPI.COMM_WORLD
rank, size, last = world.rank, world.size, world.size - 1
Request, word = MPI.Request, np.zeros(1)


def repeat(call):
    while not (result := call()):
        pass
    return result


def run_once(request):
    MPI.Prequest.Startall([request])
    request.Wait()
    request.Free()


def in_thread(call, *args):
    (thread := threading.Thread(target=call, args=args)).start()
    thread.join()


def send(comm):
    comm.send(None, last)


def pair(first, second):
    return lambda comm: first(comm) if rank == 0 else second(comm) if rank == last else None


def chain(comm):
    rank == 0 or comm.recv(source=rank - 1)
    rank == last or comm.send(None, rank + 1)


def around_messages(*receives, tags=(1, 2)):
    """Rank 0 writes again between two messages, which the last rank takes by these calls, in this order."""

    def means(comm):
        if rank == 0:
            for tag, value in zip(tags, (2, 1), strict=True):
                array[index] = value
                comm.send(None, last, tag)
        requests = [receive(comm) for receive in receives] if rank == last else []
        requests and requests[-1] and requests[-1].wait()
        assert rank != last or array[index] == 1
        Request.waitall([request for request in requests if request])

    return means


def posted_before_a_board(comm):
    """The sender counts the first message on the board that has become the oldest."""
    global array
    request = comm.irecv(source=0, tag=1) if rank == last else None
    (old := array).free()
    array = osc_rdma.GlobalArray(old.shape, comm=old.comm)
    for value in (2, 1) if rank == 0 else ():
        array[index] = value
        comm.send(None, last, 1)
    if request:
        comm.irecv(source=0, tag=1).wait()
        assert array[index] == 1
        request.wait()


def cancelled_receive(comm):
    (request := comm.irecv(source=0)).cancel()
    request.wait()
    comm.Barrier()
    around_messages(of_any_tag, of_any_tag)(comm)


def of_any_tag(comm):
    return comm.irecv(source=0)


ring = world.Create_cart([size], [True])
across = world.Split(rank > 0).Create_intercomm(0, world, 0 if rank else 1)
MEANS = [
    pair(send, lambda comm: MPI.Message.probe(comm, 0).recv()),
    pair(send, lambda comm: repeat(lambda: MPI.Message.iprobe(comm)).recv()),
    pair(send, lambda comm: repeat(comm.improbe).irecv().wait()),
    pair(send, lambda comm: Request.waitany([comm.irecv(source=0)])),
    pair(send, lambda comm: Request.waitsome(requests=(comm.irecv(),))),
    pair(lambda comm: comm.Send(buf=word, dest=last, tag=1), lambda comm: comm.Recv(word, 0, 1, MPI.Status())),
    pair(lambda comm: comm.Isend(word, last).Free(), lambda comm: repeat(comm.Irecv(word, 0).Test)),
    pair(lambda comm: run_once(comm.Send_init(word, last)), lambda comm: run_once(comm.Recv_init(word, 0))),
    pair(lambda comm: comm.recv(source=last), lambda comm: comm.issend(None, 0).wait()),
    pair(lambda comm: comm.Sendrecv_replace(word, last), lambda comm: comm.Sendrecv_replace(word, 0)),
    pair(lambda comm: pkl5.Intracomm(comm).send(word, last), lambda comm: pkl5.Intracomm(comm).recv(source=0)),
    pair(lambda comm: across.send(None, last - 1), lambda comm: across.recv()),
    around_messages(of_any_tag, of_any_tag),
    around_messages(of_any_tag, lambda comm: comm.recv(source=0)),
    around_messages(of_any_tag, lambda comm: comm.irecv(source=0, tag=1), tags=(1, 1)),
    around_messages(lambda comm: comm.irecv(source=0, tag=1), of_any_tag),
    around_messages(lambda comm: comm.recv(), of_any_tag),
    around_messages(lambda comm: comm.irecv(), of_any_tag),
    around_messages(lambda comm: comm.mprobe(0).recv(), of_any_tag),
    posted_before_a_board,
    chain,
    lambda comm: across.Barrier(),
    lambda comm: repeat(comm.Ibarrier().Test),
    lambda comm: comm.Ibcast(word).Wait(),
    lambda comm: comm.gather(None, last),
    lambda comm: comm.scan(1),
    lambda comm: comm.Allreduce(MPI.IN_PLACE, word),
    lambda comm: comm.Reduce_scatter_block(np.zeros(size), word),
    lambda comm: ring.neighbor_allgather(None),
    lambda comm: comm.Split(0).Free(),
    lambda comm: comm.Create_group(comm.group).Free(),
    lambda comm: osc_rdma.share(word, comm),
    lambda comm: list(osc_rdma.TaskPool([None], comm)),
    cancelled_receive,  # from here on, no receive is counted
    pair(lambda comm: in_thread(send, comm), lambda comm: in_thread(comm.recv)),
]

if sys.argv[1] == "ends":
    other = osc_rdma.GlobalArray(2, comm=world.Split(rank == last))
array = osc_rdma.GlobalArray(len(MEANS), comm=world.Split(sys.argv[1] == "all" or rank in (0, last)))
for index, means in enumerate(MEANS):
    comm = world.Dup()
    if rank == 0:
        array[index] = 1
    means(comm)
    assert rank != last or array[index] == 1
array.free()
finish()
