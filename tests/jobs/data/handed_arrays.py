"""`multiprocessing` hands shared arrays to spawned workers, which import this file again."""

import multiprocessing
import pickle
import threading
from multiprocessing import connection

import numpy as np
from numpy.testing import assert_array_equal
from support.process import MIB, Usage, is_shared
from support.scenarios import play

import osc_rdma

SPAWN = multiprocessing.get_context("spawn")


def inspected(arrays):
    """Whether each is mapped, and its values. The worker then writes them, which no other array may show."""
    found = []
    for each in map(np.asarray, arrays):
        found.append((is_shared(each.ctypes.data), each.copy()))
        if each.flags.writeable:
            each[...] = -5
    return found


def report(pipe, arrays):
    pipe.send(inspected(arrays))


def assert_handed(found, arrays, is_mapped=True):
    for (mapped, values), array in zip(found, arrays, strict=True):
        assert mapped == is_mapped
        assert_array_equal(values, np.asarray(array), strict=True)


def arrays():
    table, rows = osc_rdma.share(np.arange(MIB).reshape(-1, 64)), osc_rdma.share(np.arange(MIB // 8).reshape(16, -1))
    small = list(rows)
    table[[0, 5000, -1], 3] = small[0][7] = -1
    views = [table, table[9000:4000:-1, ::2], table.view(np.recarray), np.broadcast_to(table[0], (600, 64)), *small[2:]]
    copied = [small[0], small[9][1:]]  # small, and written or overlapping another
    for context in (SPAWN, multiprocessing.get_context("forkserver")):
        ours, theirs = context.Pipe()
        worker = context.Process(target=report, args=(theirs, views + copied))
        worker.start()
        found = ours.recv()
        assert_handed(found[:-2], views)
        assert_handed(found[-2:], copied, is_mapped=False)
        worker.join()
    with SPAWN.Pool(1) as pool:
        for view in views[:4] * 2:
            assert_handed(pool.apply(inspected, [[view]]), [view])
        for other in (table[1], np.ones(MIB), osc_rdma.shared_zeros(MIB)):
            assert_handed(pool.apply(inspected, [[other]]), [other], is_mapped=False)
    assert table.min() == -1 and len(pickle.dumps(table)) > table.nbytes


def beyond_workers():
    """A listener's client may be on another host, and a forked child may have ended when its message is read."""
    table = osc_rdma.share(np.arange(MIB))
    with connection.Listener(("127.0.0.1", 0)) as listener, connection.Client(listener.address) as client:
        with listener.accept() as accepted:
            sender = threading.Thread(target=client.send, args=(table,))
            sender.start()
            assert_handed(inspected([accepted.recv()]), [table], is_mapped=False)
            sender.join()
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=theirs.send, args=(table,))
    child.start()
    assert_handed(inspected([ours.recv()]), [table], is_mapped=False)
    child.join()
    before = Usage.now()
    assert osc_rdma.share(table)[-1] == MIB - 1 and before.growth().descriptors == 0


def add_up(pipe, count):
    print("the worker has read", sum(pipe.recv()[-1] == MIB - 1 for _ in range(count)), flush=True)


def unread():
    """Messages that wait take no descriptors, and can be read while their rank is exiting."""
    table, (ours, theirs) = osc_rdma.share(np.arange(MIB)), multiprocessing.Pipe()
    ours.send(table)
    before = Usage.now()
    for _ in range(29):
        ours.send(table)
    assert before.growth().descriptors == 0
    SPAWN.Process(target=add_up, args=(theirs, 30)).start()


def tensors():
    import torch

    layer = osc_rdma.share(torch.nn.Linear(512, 512).requires_grad_(False))
    with SPAWN.Pool(1) as pool:
        assert_handed(pool.apply(inspected, [[layer.weight, layer.bias]]), [layer.weight, layer.bias])
    assert is_shared(layer.weight.data_ptr())


if __name__ == "__main__":
    play(arrays, beyond_workers, unread, tensors)
