from osc_rdma._core.domain cimport Domain
from osc_rdma._core.target cimport Target, count_mapped
from osc_rdma._datatypes.layout cimport copy
from osc_rdma._system.atomics cimport i64
from osc_rdma._transports.endpoint cimport Endpoint
from osc_rdma._transports.transfer cimport PUT, Transfer, is_contiguous

cdef enum:
    HOLD_GIL = 65536  # bytes; larger copies let other threads run


cdef int move(Domain domain, Target target, Transfer *transfer) except -1
cdef int issue(Domain domain, Target target, Endpoint endpoint, Transfer *transfer) except -1
cdef int finish_and_signal(Target target, i64 offset, i64 value, bint awaited) except -1


cdef inline int put_or_get(Domain domain, Target target, Transfer *transfer) except -1:
    cdef i64 size = transfer.target.bytes
    cdef char *memory = <char *>(transfer.target.address + transfer.shift)
    if not transfer.mapped or size >= HOLD_GIL or not is_contiguous(transfer):
        return move(domain, target, transfer)
    count_mapped(target, size)
    if transfer.kind == PUT:
        copy(memory, <char *>transfer.source.address, size)
    else:
        copy(<char *>transfer.result.address, memory, size)
    return 0
