from cpython.ref cimport PyObject

from osc_rdma._datatypes.layout cimport Layout, Shape, Span
from osc_rdma._system.atomics cimport i64
from osc_rdma._window.plain_arrays cimport NUMBERS


cdef struct Typed:
    # `count` items of a datatype. The layout is borrowed from what the parsing returned.
    PyObject *layout
    i64 count


cdef enum:
    # What a call does with a buffer. Each of the last two says how to read an array whose type has no MPI datatype;
    # without them it is bytes, as for mpi4py.
    READ = 0
    WRITTEN = 1
    SINGLE = 2    # it must be one element, so bfloat16 counts by the element
    COMPUTED = 4  # the operator needs its values, so bfloat16 counts by the element and other such types are refused
    AS_MPI4PY = 8  # it is only read, but mpi4py asks for a writable one, and so do we of NumPy's arrays and of buffers


cdef (PyObject *)[NUMBERS] by_number  # the layouts of the NumPy types that have been met

cdef object parse_buffer(object window, object spec, int use, Span *span, Typed *typed)
cdef object parse_target(object window, object spec, i64 *displacement, Typed *typed)
cdef object hold_memory(object thing, i64 *address, i64 *size)
cdef int predefined_op(object op) noexcept
cdef int parse_op(object op) except -2


cdef inline const Shape *shape_of(const Typed *typed) noexcept:
    return &(<Layout>typed.layout).shape
