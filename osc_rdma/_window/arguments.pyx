"""Read buffers, targets and operators in every form that mpi4py takes, and refuse the others as it does."""

cimport numpy as cnp
from cpython.buffer cimport PyBuffer_IsContiguous, PyObject_CheckBuffer
from cpython.memoryview cimport PyMemoryView_FromObject, PyMemoryView_GET_BUFFER
from cpython.number cimport PyIndex_Check, PyNumber_Index
from cpython.tuple cimport PyTuple_GET_ITEM

from osc_rdma._datatypes.decoding cimport bfloat16, decode, known_layout
from osc_rdma._datatypes.layout cimport contiguous, place
from osc_rdma._memory.device.foreign cimport DeviceBuffer, ForeignBuffer, acquire, is_array_like
from osc_rdma._system.atomics cimport multiply_overflows
from osc_rdma._window.epochs cimport Epochs
from osc_rdma._window.plain_arrays cimport is_plain_array, length_of

from mpi4py import MPI

from osc_rdma._datatypes import elements
from osc_rdma._memory.view import View
from osc_rdma._system.errors import Error, wrong_type
from osc_rdma._window import buffers

cnp.import_array()

cdef type Datatype = MPI.Datatype, Op = MPI.Op
cdef object BOTTOM = MPI.BOTTOM
cdef tuple operators = tuple(elements.OPERATORS)
cdef dict by_format = {}


def c_int(int value):
    """Convert a rank or a key as mpi4py does: by `__int__`, so that a float will do."""
    return value


def c_size(value):
    """Likewise, a size."""
    try:
        return <i64>value
    except OverflowError:
        raise OverflowError(f"{value} does not fit in 64 bits") from None


cdef Layout layout_of(object window, object datatype, bint keep=False):
    """With `keep`, a second call gives the same object for a derived datatype too."""
    if not isinstance(datatype, Datatype):
        datatype = buffers.datatype_of(datatype)
    cdef Layout layout = known_layout(datatype)
    if layout is None:
        layout = decode(datatype, (<Epochs>window).domain.team.comm, keep)
    return layout


cdef object hold(object thing, int use, i64 *address, i64 *size, list formats):
    """Return what keeps the memory of `thing` in place. Append its format to `formats`, unless that is None."""
    cdef Py_buffer *view
    cdef bint writable = use & (WRITTEN | AS_MPI4PY)
    if formats is None and is_plain_array(thing, writable):
        address[0] = <i64>cnp.PyArray_DATA(<cnp.ndarray>thing)
        size[0] = length_of(<cnp.ndarray>thing) * cnp.PyArray_ITEMSIZE(<cnp.ndarray>thing)
        return thing
    try:
        foreign = not PyObject_CheckBuffer(thing) and is_array_like(thing)
        held = None if foreign else PyMemoryView_FromObject(thing)
    except Exception:
        if not is_array_like(thing):
            raise
        held = None
    if held is None:
        if not isinstance(thing, cnp.ndarray) or (held := buffers.plain_buffer(thing, writable, formats)) is None:
            held = acquire(thing, writable if isinstance(thing, cnp.ndarray) else use & WRITTEN)
            if formats is not None:
                formats.append(buffers.code_of((<ForeignBuffer>held).element))
        address[0], size[0] = held.address, held.nbytes
        return held
    view = PyMemoryView_GET_BUFFER(held)
    if (writable and view.readonly) or not PyBuffer_IsContiguous(view, b"A"):
        MPI.buffer.frombuffer(thing, not writable)  # raises what the object's own type would
        raise BufferError("the buffer is not contiguous, or not writable")
    address[0], size[0] = <i64>view.buf, view.len
    if formats is not None:
        # ctypes describes its unions and packed structures as bytes.
        is_opaque = view.itemsize > 1 and held.format == "B"
        formats.append(buffers.Unnamed(type(thing).__name__) if is_opaque else held.format)
    return (held, thing.obj) if type(thing) is MPI.buffer else held  # an MPI.buffer can be released under us


cdef object hold_memory(object thing, i64 *address, i64 *size):
    return hold(thing, WRITTEN, address, size, None)


def view_of(thing):
    """Window memory, as a `View` that holds it."""
    cdef i64 address = 0, size = 0
    owner = None if thing is None or thing is BOTTOM else hold_memory(thing, &address, &size)
    if type(owner) is DeviceBuffer:
        (<DeviceBuffer>owner).wait_for_kernels()
    return View(address, size, owner)


cdef object parse_buffer(object window, object spec, int use, Span *span, Typed *typed):
    """Describe a buffer specification, and return the owner of its memory and its layout."""
    cdef int number
    if is_plain_array(spec, use & (WRITTEN | AS_MPI4PY)):
        number = cnp.PyArray_TYPE(<cnp.ndarray>spec)
        if by_number[number] == NULL:
            layout = layout_of(window, buffers.datatype_of_format(spec.data.format))
            by_number[number] = <PyObject *>layout
        typed.layout, typed.count = by_number[number], length_of(<cnp.ndarray>spec)
        contiguous(span, <i64>cnp.PyArray_DATA(<cnp.ndarray>spec), typed.count * shape_of(typed).size, <PyObject *>spec)
        return spec

    count = displacement = datatype = None
    if PyObject_CheckBuffer(spec):
        thing = spec
    elif not isinstance(spec, (list, tuple)):
        if not is_array_like(spec):
            raise TypeError("message: expecting buffer or list/tuple")
        thing = spec
    elif len(spec) == 2:
        thing, count = spec
        if isinstance(count, (Datatype, str)):
            count, datatype = None, count
    elif len(spec) == 3:
        thing, count, datatype = spec
    elif len(spec) == 4:
        thing, count, displacement, datatype = spec
    else:
        raise ValueError("message: expecting 2 to 4 items")
    if isinstance(count, (list, tuple)) and len(spec) < 4:
        count, displacement = count
    return parse_parts(window, thing, count, displacement, datatype, use, span, typed)


cdef Layout layout_of_format(object window, object format, int use):
    if type(format) is not str:
        if use & (SINGLE | COMPUTED) and format == buffers.BFLOAT16:
            return bfloat16
        if use & COMPUTED:
            raise Error(MPI.ERR_TYPE, f"no arithmetic is known for elements of {format.name}: "
                                      "they can only be moved, replaced or combined bit by bit")
        format = "B"
    layout = by_format.get(format)
    if layout is None:
        layout = by_format[format] = layout_of(window, buffers.datatype_of_format(format))
    return layout


cdef object parse_parts(window, thing, count, displacement, datatype, int use, Span *span, Typed *typed):
    cdef i64 start = 0, size = 0, skipped = 0
    cdef list formats = [] if datatype is None else None
    cdef Layout layout
    absolute = thing is None or thing is BOTTOM
    owner = None if absolute else hold(thing, use, &start, &size, formats)
    if displacement is not None:
        skipped = PyNumber_Index(displacement)
    if formats:
        layout = layout_of_format(window, formats[0], use)
    elif size and (count is None or skipped) and isinstance(datatype, Datatype) and not datatype:
        raise ValueError("message: cannot infer count or displacement, datatype is null")
    else:
        layout = layout_of(window, datatype, use & SINGLE)
    cdef i64 extent = layout.shape.extent
    if skipped < 0:
        raise ValueError(f"message: negative displacement {displacement}")
    if skipped and (extent <= 0 or multiply_overflows(skipped, extent, &skipped) or skipped > size):
        raise ValueError(f"message: displacement {displacement} out of bounds, with datatype extent {extent}")
    if count is not None:
        typed.count = PyNumber_Index(count)
        if typed.count < 0:
            raise ValueError(f"message: negative count {count}")
        if typed.count and thing is None:
            raise ValueError(f"message: buffer is None but count is {count}")
    elif size > skipped and (extent <= 0 or (size - skipped) % extent):
        raise ValueError(f"message: cannot infer count, buffer length {size - skipped} "
                         f"is not a multiple of datatype extent {extent}")
    else:
        typed.count = (size - skipped) // extent if size > skipped else 0
    if not place(span, start + skipped, &layout.shape, typed.count):
        raise Error(MPI.ERR_COUNT, f"{count} items of the datatype overflow 64 bits")
    if span.bytes and (span.low < start or span.high > start + size):
        buffers.check_reach(thing, owner, span.low, span.high)
    span.device = (<DeviceBuffer>owner).gpu.number if span.bytes and type(owner) is DeviceBuffer else 0
    span.stream = (<DeviceBuffer>owner).stream if span.device else 0
    owner = owner, layout
    typed.layout, span.owner = <PyObject *>layout, <PyObject *>owner
    return owner


cdef inline bint is_integral(object thing) except -1:
    """Every NumPy array has `__index__`, but only an integer one without dimensions is a number."""
    if isinstance(thing, cnp.ndarray):
        return cnp.PyArray_NDIM(<cnp.ndarray>thing) == 0 and cnp.PyArray_ISINTEGER(<cnp.ndarray>thing)
    return PyIndex_Check(thing)


cdef object parse_target(object window, object spec, i64 *displacement, Typed *typed):
    """Override the origin's count and datatype in `typed` with the target's, and return the owner of the layout."""
    if type(spec) is not tuple and is_integral(spec):
        displacement[0] = PyNumber_Index(spec)
        return None
    if not isinstance(spec, (list, tuple)):
        raise ValueError("target: expecting integral or list/tuple")
    cdef Py_ssize_t length = len(spec)
    if length > 3:
        raise ValueError("target: expecting 3 items at most")
    if length > 0:
        displacement[0] = PyNumber_Index(spec[0])
    if length > 1:
        typed.count = PyNumber_Index(spec[1])
        if typed.count < 0:
            raise Error(MPI.ERR_COUNT, f"the target count {typed.count} is negative")
    layout = layout_of(window, spec[2]) if length > 2 else None
    if layout is not None:
        typed.layout = <PyObject *>layout
    return layout


cdef int predefined_op(object op) noexcept:
    """The number of one of mpi4py's own operator objects; -1 for anything else, even a copy of one."""
    cdef int number
    for number in range(len(operators)):
        if <PyObject *>op == PyTuple_GET_ITEM(operators, number):
            return number
    return -1


cdef int parse_op(object op) except -2:
    """The operator's number, or -1 if it is not predefined."""
    cdef int number = predefined_op(op)
    if number >= 0:
        return number
    if not isinstance(op, Op):
        raise wrong_type("op", Op, op)
    return operators.index(op) if op in operators else -1
