from cpython.ref cimport PyObject

from osc_rdma._datatypes.layout cimport Layout, Shape, Span
from osc_rdma._system.atomics cimport i64


cdef struct Typed:
    # `count` items of a datatype. The layout is borrowed from what the parsing returned.
    PyObject *layout
    i64 count


cdef object parse_buffer(object spec, bint writable, Span *span, Typed *typed)
cdef object parse_target(object spec, i64 *displacement, Typed *typed)
cdef object hold_memory(object thing, i64 *address, i64 *size)
cdef int parse_op(object op) except -2


cdef inline const Shape *shape_of(const Typed *typed) noexcept:
    return &(<Layout>typed.layout).shape
