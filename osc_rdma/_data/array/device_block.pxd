from osc_rdma._core.domain cimport Domain
from osc_rdma._data.array.distribution cimport Distribution
from osc_rdma._datatypes.layout cimport Span
from osc_rdma._memory.device.foreign cimport ForeignBuffer
from osc_rdma._memory.device.streams cimport Stream
from osc_rdma._system.atomics cimport i64


cdef class DeviceBlock:
    cdef Domain domain
    cdef Distribution distribution
    cdef object library
    cdef ForeignBuffer memory
    cdef Stream last           # that has been given work, or None
    cdef list mappings         # of other ranks' blocks; None until they have been needed
    cdef ForeignBuffer table   # the blocks' addresses, and then each axis's starts; None unless all are mapped
    cdef bint has_atomics      # on all blocks
    cdef i64 *refused          # see jobs.h
    cdef object refused_owner

    cdef ForeignBuffer renewed(self)
    cdef Stream stream_of(self, ForeignBuffer buffer)


cdef void mark_on_device(Span *span, ForeignBuffer buffer, owner) noexcept
