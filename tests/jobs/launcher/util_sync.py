"""The counter, mutex, condition and semaphore of mpi4py.util.sync, on our windows."""

from mpi4py import MPI
from mpi4py.util import sync
from support.reporting import finish

import osc_rdma

osc_rdma.install()
assert issubclass(MPI.Win, osc_rdma.Win)
comm = MPI.COMM_WORLD

counter = sync.Counter(comm=comm)
assert sorted(comm.allreduce([next(counter) for _ in range(10)])) == list(range(10 * comm.size))
counter.free()

for guard in (sync.Mutex(comm=comm), sync.Mutex(recursive=True, comm=comm), sync.Semaphore(1, comm=comm)):
    inside = sync.Counter(comm=comm)
    for _ in range(5):
        with guard:
            assert inside.next(1) == 0
            assert inside.next(-1) == 1
    comm.Barrier()
    inside.free()
    guard.free()

condition, turn = sync.Condition(comm=comm), sync.Counter(comm=comm)
with condition:
    condition.wait_for(lambda: turn.next(0) == comm.size - 1 - comm.rank)
    assert next(turn) == comm.size - 1 - comm.rank
    condition.notify_all()
comm.Barrier()
turn.free()
condition.free()
finish()
