cimport numpy as cnp
from cpython.list cimport PyList_GET_ITEM
from cpython.ref cimport PyObject

from osc_rdma._core.protocols.mapped cimport access_mapped
from osc_rdma._core.target cimport Peer, Target, mapped_address
from osc_rdma._datatypes.layout cimport OP_NO_OP, OP_SUM, OP_SWAP_IF_EQUAL, Layout, Operator
from osc_rdma._datatypes.reduction cimport Operands, allows
from osc_rdma._system.atomics cimport i64, multiply_overflows
from osc_rdma._transports.transfer cimport ACCUMULATE, PUT, Kind
from osc_rdma._window.arguments cimport by_number, predefined_op
from osc_rdma._window.epochs cimport Epochs, may_access
from osc_rdma._window.plain_arrays cimport is_plain_array, length_of


cdef struct Call:
    # The arguments of an operation, borrowed. Those that it doesn't have, or that were left out, are null.
    PyObject *origin
    PyObject *compare
    PyObject *result
    PyObject *rank
    PyObject *target
    PyObject *op
    PyObject *notification
    PyObject *completion


cdef int put_or_get(Epochs window, Kind kind, const Call *call) except -1
cdef int accumulate(Epochs window, const Call *call) except -1
cdef int single_element(Epochs window, const Call *call) except -1


# The simplest calls need no `Transfer`: plain arrays, a rank and a displacement that are ints, mapped memory.
# These return False, with nothing done, for any other call and for any mistake. Those above then have their turn.
# They run no bytecode and keep the GIL, so whatever they borrow stays in place.

cdef struct Array:
    char *data
    i64 count, size
    PyObject *layout


cdef struct TargetOffset:
    Target *target
    i64 offset
    char *address


cdef inline bint read_array(PyObject *thing, bint writable, Array *array) noexcept:
    if not is_plain_array(<object>thing, writable):
        return False
    array.layout = by_number[cnp.PyArray_TYPE(<cnp.ndarray>thing)]
    if array.layout == NULL:
        return False
    array.data = <char *>cnp.PyArray_DATA(<cnp.ndarray>thing)
    array.count = length_of(<cnp.ndarray>thing)
    array.size = array.count * (<Layout>array.layout).shape.size
    return array.size > 0


cdef inline bint read_alike(PyObject *thing, bint writable, const Array *origin, Array *array) noexcept:
    return read_array(thing, writable, array) and array.layout == origin.layout and array.count == origin.count


cdef inline bint find_place(Epochs window, const Call *call, i64 size, TargetOffset *place) except -1:
    """No target of a dynamic window is mapped as a whole."""
    if type(<object>call.rank) is not int:
        return False
    cdef int rank = <object>call.rank
    if not 0 <= rank < window.size:
        return False
    cdef PyObject *peer = PyList_GET_ITEM(window.domain.table, rank)
    if peer == <PyObject *>None or not may_access(window, &(<Peer>peer).target):
        return False
    place.target = &(<Peer>peer).target
    cdef i64 displacement = 0
    if call.target:
        if type(<object>call.target) is not int:
            return False
        displacement = <object>call.target
    if multiply_overflows(displacement, place.target.unit, &place.offset):
        return False
    place.address = mapped_address(place.target, place.offset, size)
    return place.address != NULL


cdef inline bint move_mapped(Epochs window, Kind kind, const Call *call) except -1:
    cdef Array local
    cdef TargetOffset place
    if not (read_array(call.origin, kind != PUT, &local) and find_place(window, call, local.size, &place)):
        return False
    return access_mapped(place.target, kind, Operator(0, 0, 0), place.address, place.offset, local.size,
                         Operands(local.data, NULL, local.data))


cdef inline bint accumulate_mapped(Epochs window, const Call *call, bint is_single) except -1:
    """Any of the accumulates. With `is_single`, the call takes only one element."""
    cdef Array origin, compare, result
    cdef TargetOffset place
    compare.data = result.data = NULL
    if not read_array(call.origin, call.result and not is_single, &origin):
        return False
    if is_single and origin.count != 1:
        return False
    if call.compare and not read_alike(call.compare, False, &origin, &compare):
        return False
    if call.result:
        if not read_alike(call.result, True, &origin, &result):
            return False
        if origin.data < result.data + result.size and result.data < origin.data + origin.size:
            return False
    if not find_place(window, call, origin.size, &place):
        return False
    cdef int op = OP_SWAP_IF_EQUAL if call.compare else OP_SUM
    if call.op:
        op = predefined_op(<object>call.op)
    cdef Operator element = (<Layout>origin.layout).shape.element
    element.op = op
    if op < 0 or (op == OP_NO_OP and not call.result) or not allows(element):
        return False
    return access_mapped(place.target, ACCUMULATE, element, place.address, place.offset, origin.size,
                         Operands(origin.data, compare.data, result.data))
