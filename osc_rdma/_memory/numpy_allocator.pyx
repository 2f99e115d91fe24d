"""NumPy's default allocator (NEP 49), moved to the shareable heap. What the heap can't give stays unshared.

A handler that is set the usual way holds for one context only, and a thread may begin with an empty one. So the default
handler itself is changed, and arrays from before that are freed by its old functions.
"""

from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.string cimport memcpy, strcpy

cimport numpy

from osc_rdma._memory cimport heap, segments
from osc_rdma._memory.numpy_handlers cimport Allocator, Handler, PyDataMem_DefaultHandler
from osc_rdma._system.atomics cimport i64

from osc_rdma._system import limits

numpy.import_array()

cdef Allocator original
# The kernel refuses an absurd malloc, but no size of a sparse file. NumPy's MemoryError must survive.
cdef size_t largest = limits.PHYSICAL


cdef inline void *shared(size_t size, heap.Contents contents) noexcept:
    return NULL if size > largest or segments.forked else heap.allocate(size, 64, contents, True)


cdef void *allocate(void *context, size_t size) noexcept:
    cdef void *memory = shared(size, heap.ANY)
    return memory if memory else original.malloc(context, size)


cdef void *allocate_zeros(void *context, size_t count, size_t size) noexcept:
    cdef void *memory = shared(count * size, heap.ZEROS)
    return memory if memory else original.calloc(context, count, size)


cdef void free(void *context, void *memory, size_t size) noexcept:
    if not heap.free(<char *>memory):
        original.free(context, memory, size)


cdef void *reallocate(void *context, void *memory, size_t size) noexcept with gil:  # the one call made without the GIL
    if memory and not segments.holds(<i64>memory, 0):
        return original.realloc(context, memory, size)
    if memory and heap.resize(<char *>memory, size):
        return memory
    cdef void *moved = allocate(context, size)
    if moved and memory:
        memcpy(moved, memory, min(size, <size_t>heap.size_of(<char *>memory)))
        heap.free(<char *>memory)
    return moved


def use():
    """Allocate the data of arrays from the shareable heap, from now on. No other thread may be using NumPy."""
    global original
    cdef Handler *handler = <Handler *>PyCapsule_GetPointer(<object>PyDataMem_DefaultHandler, "mem_handler")
    if original.free == NULL:
        original = handler.allocator
        strcpy(handler.name, "osc_rdma")
        handler.allocator = Allocator(original.ctx, allocate, allocate_zeros, reallocate, free)
