from osc_rdma._core.sync.remote_counters cimport RemoteCounters
from osc_rdma._memory.control cimport Control
from osc_rdma._system.atomics cimport i64
from osc_rdma._system.wait cimport Progress


cdef int wait_for_stripes(Progress progress, Control *control, unsigned stripes, unsigned busy) except -1
cdef int lock_as(RemoteCounters control, unsigned stripes, i64 holder) except -1
cdef int unlock_as(RemoteCounters control, unsigned stripes, i64 holder) except -1
