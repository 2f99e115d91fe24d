"""Fill a dict until memory runs out: under a cgroup's limit, or else under the resource limit that is named."""

import itertools
import resource
import sys

from mpi4py import MPI
from support.process import MIB, status_bytes
from support.reporting import finish
from support.windows import WORLD, fails_with

from osc_rdma import GlobalDict


def value_of(key):
    return bytes([key % 251]) * (
        1000 if "RLIMIT_AS" in sys.argv else 100_000
    )  # Python must not be the first to run out


with GlobalDict(WORLD) as first:  # sets up all that is not a dict's own
    len(first)
for name in sys.argv[1:]:
    limit = 20 * MIB + (status_bytes("VmSize") if name == "RLIMIT_AS" else 0)
    resource.setrlimit(getattr(resource, name), (limit, resource.RLIM_INFINITY))

with GlobalDict(WORLD) as d:
    if WORLD.rank == 0:
        with fails_with(MPI.ERR_NO_MEM, sys.argv[1] if sys.argv[1:] else "memory"):
            for count in itertools.count():
                d[count] = value_of(count)
        resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
        assert len(d) == count > 50
        assert all(d.pop(key) == value_of(key) for key in range(count))
        d[0] = value_of(0)
finish()
