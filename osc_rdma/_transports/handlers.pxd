from osc_rdma._datatypes.layout cimport Fragment, Operator
from osc_rdma._datatypes.reduction cimport Operands
from osc_rdma._memory.control cimport Control
from osc_rdma._system.atomics cimport i64
from osc_rdma._transports.transfer cimport Status

cdef enum:
    SCATTERED_ACCUMULATE  # a key is the offset of a block, and may repeat
    HANDLERS


cdef struct Records:
    # A batch. The fragment has their keys; the operands have their values, and room for their answers.
    const Fragment *keys
    Operator operator
    Operands operands


cdef Status apply(int handler, char *memory, i64 size, Control *control, const Records *records) noexcept nogil
