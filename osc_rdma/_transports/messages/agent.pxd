from osc_rdma._system.atomics cimport i64
from osc_rdma._system.linux cimport pollfd

cdef enum:
    FOREVER = -1
    MOST_FABRICS = 2


cdef struct Fabrics:
    # How a server attends to the fabrics that are open.
    bint (*serve)() noexcept nogil         # under the server lock
    bint (*has_requests)() noexcept nogil  # with no lock
    bint (*is_in_use)() noexcept nogil     # by a thread of the program
    # Set a descriptor for each, and return how long the agent may sleep.
    i64 (*before_sleep)(pollfd *descriptors, i64 idle) noexcept nogil


cdef void watch(Fabrics offered) noexcept
cdef void call_server() noexcept nogil
cdef void attend() noexcept nogil
cdef void note_large_copy(i64 time) noexcept nogil
cpdef void interrupt_sleep() noexcept nogil
