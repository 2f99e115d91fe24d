"""A NumPy data allocator (NEP 49) on the shareable heap. What the heap can't give comes from malloc, unshared."""

from cpython.pycapsule cimport PyCapsule_New
from libc cimport stdlib
from libc.string cimport memcpy, strcpy
from posix.unistd cimport _SC_PAGESIZE, sysconf

cimport numpy

from osc_rdma._memory cimport heap, segments
from osc_rdma._memory.numpy_handlers cimport Handler, PyDataMem_SetHandler
from osc_rdma._system.atomics cimport i64

cdef extern from "<unistd.h>":
    enum: _SC_PHYS_PAGES

numpy.import_array()

cdef Handler handler
cdef const bint *forked = segments.forked_flag()
cdef bint any_unshared = False  # until then, no pointer needs looking up
# The kernel refuses an absurd malloc, but no size of a sparse file. NumPy's MemoryError must survive.
cdef size_t largest = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE)


cdef inline void *shared(size_t size, heap.Contents contents) noexcept:
    global any_unshared
    cdef void *memory = NULL if size > largest or forked[0] else heap.allocate(size, 64, contents)
    if memory == NULL:
        any_unshared = True
    return memory


cdef void *allocate(void *context, size_t size) noexcept:
    cdef void *memory = shared(size, heap.ANY)
    return memory if memory else stdlib.malloc(size)


cdef void *allocate_zeros(void *context, size_t count, size_t size) noexcept:
    cdef void *memory = shared(count * size, heap.ZEROS)
    return memory if memory else stdlib.calloc(count, size)


cdef void free(void *context, void *memory, size_t size) noexcept:
    if memory and (not any_unshared or segments.holds(<i64>memory, 0)):
        heap.free(<char *>memory)
    else:
        stdlib.free(memory)


cdef void *reallocate(void *context, void *memory, size_t size) noexcept with gil:  # the one call made without the GIL
    if memory and not segments.holds(<i64>memory, 0):
        return stdlib.realloc(memory, size)
    if memory and heap.resize(<char *>memory, size):
        return memory
    cdef void *moved = allocate(context, size)
    if moved and memory:
        memcpy(moved, memory, min(size, <size_t>heap.size_of(<char *>memory)))
        heap.free(<char *>memory)
    return moved


strcpy(handler.name, "osc_rdma")
handler.version = 1
handler.allocator.malloc, handler.allocator.calloc = allocate, allocate_zeros
handler.allocator.realloc, handler.allocator.free = reallocate, free
cdef object capsule = PyCapsule_New(&handler, "mem_handler", NULL)


def use():
    """Allocate the data of arrays from the shareable heap, from now on in this thread."""
    PyDataMem_SetHandler(capsule)
