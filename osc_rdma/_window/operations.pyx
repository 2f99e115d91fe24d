"""Turn the arguments of a communication call into one checked `Transfer`."""

from osc_rdma._core.spans cimport move_to_copy
from osc_rdma._core.submit cimport start_transfer
from osc_rdma._core.target cimport STARTED
from osc_rdma._datatypes.layout cimport OP_REPLACE, TYPE_NONE, Shape, Span, contiguous, place
from osc_rdma._datatypes.reduction cimport element_size
from osc_rdma._datatypes.tree cimport signatures_match
from osc_rdma._system.atomics cimport peek
from osc_rdma._transports.transfer cimport Transfer, begin_transfer, local_span
from osc_rdma._window.arguments cimport (
    AS_MPI4PY, COMPUTED, READ, SINGLE, WRITTEN, Typed, parse_buffer, parse_op, parse_target, shape_of,
)
from osc_rdma._window.epochs cimport ACTIVE, UNLOCKED, accessible

from mpi4py import MPI

from osc_rdma._datatypes import elements
from osc_rdma._system.errors import Error

cdef extern from "osc_rdma/_datatypes/kernels.h":
    enum: OP_BAND, OP_BOR, OP_BXOR

cdef int PROC_NULL = MPI.PROC_NULL
cdef str LENIENT = "osc_rdma_checks=lenient"


cdef inline void prepare(Transfer *transfer, Kind kind, const Call *call) noexcept:
    begin_transfer(transfer, kind, <PyObject *>None)
    transfer.completion = call.completion


cdef inline void inherit(Typed *typed, const Typed *origin) noexcept:
    # Word by word: one wide load of two fresh stores would stall.
    typed.layout, typed.count = origin.layout, peek(&origin.count)


cdef inline object read_target(Epochs window, PyObject *spec, i64 *displacement, Typed *typed):
    displacement[0] = 0
    if spec == NULL or spec == <PyObject *>None:
        return None
    if type(<object>spec) is int:
        displacement[0] = <object>spec
        return None
    return parse_target(window, <object>spec, displacement, typed)


cdef inline int place_target(Transfer *transfer, const Target *target, i64 displacement, const Typed *typed) except -1:
    cdef i64 offset
    if (
        multiply_overflows(displacement, target.unit, &offset)
        or not place(&transfer.target, offset, shape_of(typed), typed.count)
    ):
        raise Error(MPI.ERR_RMA_RANGE, f"displacement {displacement} and count {typed.count} reach past 64 bits, "
                                       f"outside rank {target.rank}'s window")
    transfer.target.owner = typed.layout
    return 0


cdef inline int run(Epochs window, Peer peer, Transfer *transfer, const Call *call) except -1:
    if call.notification:
        window.counters().with_notification(peer, transfer, <object>call.notification)
    else:
        start_transfer(peer, transfer)
    if window.all_state == UNLOCKED and peer.target.access < STARTED:
        window.fence_state = ACTIVE
    return 0


cdef int require_lenient(Epochs window, Operator first, Operator second) except -1:
    """For types that differ where bytes are only copied, which is erroneous but harmless."""
    if not window.hints.lenient:
        raise Error(MPI.ERR_TYPE, f"{types_differ(first, second)} ({LENIENT} copies the bytes)")
    return 0


cdef inline int fit(const Span *sender, Span *receiver) except -1:
    """Cut the receiving side to what is sent."""
    if sender.bytes > receiver.bytes:
        raise Error(MPI.ERR_TYPE, f"the type signatures differ: {sender.bytes} bytes don't fit in {receiver.bytes}")
    receiver.bytes = sender.bytes
    return 0


cdef int match(Epochs window, Span *sender, const Typed *sent, Span *receiver, const Typed *received) except -1:
    """Check the two sides of a put or get as MPI matches a send with a receive, and `fit` them."""
    cdef Operator first = shape_of(sent).element, second = shape_of(received).element
    cdef i64 room = receiver.bytes
    fit(sender, receiver)
    if sender.bytes and sent.layout != received.layout and not (first.type and same_element(first, second)):
        if not signatures_match(<Layout>sent.layout, sender.bytes, <Layout>received.layout, room):
            require_lenient(window, first, second)
    return 0


cdef inline bint same_element(Operator first, Operator second) noexcept:
    return first.type == second.type and first.index == second.index


cdef int allow_other_source(Epochs window, const Transfer *transfer, Operator element) except -1:
    """An origin of another type than the target has a meaning only where it replaces whole elements."""
    if transfer.operator.op != OP_REPLACE or transfer.source.bytes % element_size(transfer.operator):
        raise Error(MPI.ERR_TYPE, types_differ(element, transfer.operator))
    return require_lenient(window, element, transfer.operator)


cdef str types_differ(Operator first, Operator second):
    return f"the type signatures differ: {name_of(first)} meets {name_of(second)}"


cdef str name_of(Operator element):
    return elements.describe((element.type, element.index))


cdef int put_or_get(Epochs window, Kind kind, const Call *call) except -1:
    cdef Transfer transfer
    cdef Typed local_type, target_type
    cdef i64 displacement
    cdef int rank = <object>call.rank
    if rank == PROC_NULL:
        return 0
    prepare(&transfer, kind, call)
    cdef Span *local = local_span(&transfer)
    _origin = parse_buffer(window, <object>call.origin, READ if kind == PUT else WRITTEN, local, &local_type)
    inherit(&target_type, &local_type)
    _layout = read_target(window, call.target, &displacement, &target_type)
    cdef Peer peer = accessible(window, rank)
    place_target(&transfer, &peer.target, displacement, &target_type)
    if target_type.layout != local_type.layout or target_type.count != local_type.count:
        if kind == PUT:
            match(window, local, &local_type, &transfer.target, &target_type)
        else:
            match(window, &transfer.target, &target_type, local, &local_type)
    return run(window, peer, &transfer, call)


cdef inline int read_op(const Call *call) except -2:
    return parse_op(<object>call.op) if call.op else OP_SUM


cdef inline int use_for(int op) noexcept:
    """Some operators give the same bits whatever the elements are."""
    if op in (OP_REPLACE, OP_NO_OP, OP_SWAP_IF_EQUAL, OP_BAND, OP_BOR, OP_BXOR):
        return READ
    return COMPUTED


cdef inline int set_operator(Epochs window, Transfer *transfer, int op, Operator element) except -1:
    element.op = op
    transfer.operator = element
    if op < 0:
        raise Error(MPI.ERR_OP, "the operator is null or user-defined: accumulates take predefined ones only")
    if not allows(element):
        transfer.operator = substitute_for(window, element)
    return 0


cdef Operator substitute_for(Epochs window, Operator operator) except *:
    """The operator is not defined on its type. Raise, unless lenient checks give it a meaning."""
    cdef int bits
    if operator.type == TYPE_NONE:
        raise Error(MPI.ERR_TYPE, "an accumulate needs a datatype that is built from one predefined type")
    if operator.op == OP_SWAP_IF_EQUAL:
        bits = 0 if operator.index else elements.sized_type("u", element_size(operator))
        if bits and window.hints.lenient:
            operator.type = bits
            return operator
        cause = f"compare-and-swap needs an integer, logical or byte type, not {name_of(operator)}"
        raise Error(MPI.ERR_TYPE, f"{cause} ({LENIENT} compares the bits)" if bits else cause)
    raise Error(MPI.ERR_OP, f"{elements.OPERATOR_NAMES[operator.op]} is not defined on {name_of(operator)}")


cdef inline object keep_apart(Transfer *transfer):
    """Copy the source if the result would overwrite it before it is read. Return the copy."""
    cdef const Span *source = &transfer.source
    cdef const Span *result = &transfer.result
    if source.device or result.device or source.low >= result.high or result.low >= source.high:
        return None
    return move_to_copy(&transfer.source)


cdef int accumulate(Epochs window, const Call *call) except -1:
    """`Accumulate`, and with a result `Get_accumulate`."""
    cdef Transfer transfer
    cdef Typed origin_type, result_type, target_type
    cdef i64 displacement
    cdef int rank = <object>call.rank, op = read_op(call)
    if rank == PROC_NULL:
        return 0
    prepare(&transfer, ACCUMULATE, call)
    cdef int use = use_for(op)
    cdef int origin_use = use | (AS_MPI4PY if call.result else READ)
    _origin = parse_buffer(window, <object>call.origin, origin_use, &transfer.source, &origin_type)
    inherit(&target_type, &origin_type)
    _layout = read_target(window, call.target, &displacement, &target_type)
    if call.result:
        _result = parse_buffer(window, <object>call.result, use | WRITTEN, &transfer.result, &result_type)
    cdef Peer peer = accessible(window, rank)
    place_target(&transfer, &peer.target, displacement, &target_type)
    cdef const Shape *shape = shape_of(&target_type)
    if transfer.target.bytes or op < 0:
        set_operator(window, &transfer, op, shape.element)
    if op == OP_NO_OP:
        if not call.result:
            raise Error(MPI.ERR_OP, "NO_OP is for operations that fetch")
        contiguous(&transfer.source, 0, 0, <PyObject *>None)
    elif target_type.layout != origin_type.layout or target_type.count != origin_type.count:
        if transfer.source.bytes and transfer.target.bytes:
            if not same_element(shape_of(&origin_type).element, shape.element):
                allow_other_source(window, &transfer, shape_of(&origin_type).element)
        if call.result and transfer.source.bytes < transfer.target.bytes:
            raise Error(MPI.ERR_TYPE, f"the type signatures differ: the origin has {transfer.source.bytes} bytes "
                                      f"for the target's {transfer.target.bytes}")
        fit(&transfer.source, &transfer.target)
    if call.result:
        if transfer.target.bytes and transfer.result.bytes:
            if not same_element(shape.element, shape_of(&result_type).element):
                require_lenient(window, shape.element, shape_of(&result_type).element)
        fit(&transfer.target, &transfer.result)
        _copy = keep_apart(&transfer)
    return run(window, peer, &transfer, call)


cdef int single_element(Epochs window, const Call *call) except -1:
    """`Fetch_and_op`, and with a value to compare `Compare_and_swap`."""
    cdef Transfer transfer
    cdef Typed origin_type, compare_type, result_type
    cdef Span compare
    cdef int rank = <object>call.rank, op = OP_SWAP_IF_EQUAL if call.compare else read_op(call)
    cdef i64 displacement = 0
    if call.target:
        displacement = <object>call.target
    if rank == PROC_NULL:
        return 0
    prepare(&transfer, ACCUMULATE, call)
    cdef int use = use_for(op) | SINGLE
    _origin = parse_buffer(window, <object>call.origin, use, &transfer.source, &origin_type)
    inherit(&compare_type, &origin_type)
    if call.compare:
        _compare = parse_buffer(window, <object>call.compare, use, &compare, &compare_type)
        if compare.device:
            transfer.device_compare = &compare
        else:
            transfer.compare = <char *>compare.address
    _result = parse_buffer(window, <object>call.result, use | WRITTEN, &transfer.result, &result_type)
    if origin_type.count != 1 or compare_type.count != 1 or result_type.count != 1:
        counts = {"origin": origin_type.count, "compare": compare_type.count, "result": result_type.count}
        raise ValueError([f"{name}: expecting a single element, got {n}" for name, n in counts.items() if n != 1][0])
    if origin_type.layout != compare_type.layout or origin_type.layout != result_type.layout:
        name = "compare" if origin_type.layout != compare_type.layout else "result"
        raise ValueError(f"mismatch in origin and {name} MPI datatypes")
    cdef Peer peer = accessible(window, rank)
    set_operator(window, &transfer, op, shape_of(&origin_type).element)
    if transfer.source.bytes != element_size(transfer.operator):
        raise Error(MPI.ERR_TYPE, "the datatype must be a predefined one")
    place_target(&transfer, &peer.target, displacement, &origin_type)
    if op == OP_NO_OP:
        contiguous(&transfer.source, 0, 0, <PyObject *>None)
    _copy = keep_apart(&transfer)
    return run(window, peer, &transfer, call)
