# NumPy's allocators for the data of arrays (NEP 49).

from cpython.ref cimport PyObject

cdef extern from "numpy/arrayobject.h":
    ctypedef struct Allocator "PyDataMemAllocator":
        void *ctx
        void *(*malloc)(void *context, size_t size) noexcept
        void *(*calloc)(void *context, size_t count, size_t size) noexcept
        void *(*realloc)(void *context, void *memory, size_t size) noexcept nogil
        void (*free)(void *context, void *memory, size_t size) noexcept
    ctypedef struct Handler "PyDataMem_Handler":
        char[127] name
        unsigned char version
        Allocator allocator
    ctypedef struct ArrayFields "PyArrayObject_fields":
        PyObject *mem_handler
    PyObject *PyDataMem_DefaultHandler
