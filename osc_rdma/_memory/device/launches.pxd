from osc_rdma._datatypes.layout cimport Operator, Span
from osc_rdma._memory.device.streams cimport Stream
from osc_rdma._system.atomics cimport i64


cdef i64 launch(Stream stream, Operator operator, const Span *target, i64 shift, const Span *source,
                const Span *result, const Span *compare) except -1
cdef bint is_atomic(Operator operator, const Span *target, i64 shift) except -1
