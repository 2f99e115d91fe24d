from osc_rdma._datatypes.layout cimport Fragment, Operator
from osc_rdma._datatypes.reduction cimport Operands
from osc_rdma._memory.control cimport Control
from osc_rdma._system.atomics cimport i64
from osc_rdma._transports.transfer cimport Status

cdef enum:
    SCATTERED_ACCUMULATE  # a key is the offset of a block, and may repeat
    TABLE_CALL            # the one key says which bytes of which call these are: see `Mailboxes`
    HANDLERS

cdef enum:
    TICKET_SHIFT = 40


cdef struct Records:
    # A batch. The fragment has their keys; the operands have their values, and room for their answers.
    const Fragment *keys
    Operator operator
    Operands operands


cdef Status apply(int handler, char *memory, i64 size, Control *control, const Records *records,
                  i64 *answered=*) noexcept nogil
