from osc_rdma._memory.control cimport Control
from osc_rdma._system.atomics cimport i64

cdef enum Role:
    WORDS    # takes atomics; opens with a bell
    MEMORY   # takes transfers, within one range
    REGIONS  # takes transfers, within the regions of the control block's table


cdef struct Exposure:
    i64 key  # zero while the place is free
    Role role
    i64 address, size
    Control *control
    Control *host_lock_block  # unless null, atomics on the host lock of `control` go to the host lock of this block


cdef bint has_exposures() noexcept nogil
cdef bint has_server() noexcept nogil
cdef bint try_serving() noexcept nogil
cdef void stop_serving() noexcept nogil
cdef void lock_out_servers() noexcept nogil
cdef const Exposure *exposure_of(i64 key) noexcept nogil
