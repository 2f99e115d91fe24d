from osc_rdma._data.access cimport Access
from osc_rdma._data.array.selection cimport Selection
from osc_rdma._transports.transfer cimport Transfer


cdef int start_points(Access access, Selection selection, const Transfer *whole) except -1
