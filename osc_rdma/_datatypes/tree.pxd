from osc_rdma._datatypes.layout cimport Branch, Layout
from osc_rdma._system.atomics cimport i64, multiply_overflows


cdef Layout basic(int number, i64 size)
cdef Layout paired(Layout value, Layout index)
cdef Layout repeated(Layout item, i64 offset, i64 count, i64 stride)
cdef Layout arranged(Layout item, Branch *branches, i64 count, list held)
cdef Layout scattered(Layout block, const i64 *displacements, i64 count, i64 unit)
cdef Layout mixed(list items, Branch *branches)
cdef Layout with_extent(Layout layout, i64 extent)
cdef bint signatures_match(Layout sent, i64 sent_bytes, Layout received, i64 received_bytes) noexcept
cdef int too_large() except -1


cdef inline i64 product(i64 first, i64 second) except? -1:
    cdef i64 result
    if multiply_overflows(first, second, &result):
        too_large()
    return result
