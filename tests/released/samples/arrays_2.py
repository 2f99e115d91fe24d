from mpi4py import MPI

import osc_rdma

mine = [task * task for task in osc_rdma.tasks(100)]
assert MPI.COMM_WORLD.allreduce(sum(mine)) == 328350
