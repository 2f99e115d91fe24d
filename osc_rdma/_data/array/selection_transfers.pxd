cimport numpy as cnp

from osc_rdma._data.access cimport Access
from osc_rdma._data.array.selection cimport Selection


cpdef int start(Access access, Selection selection, cnp.ndarray source, cnp.ndarray result, tuple operator=*,
                cnp.ndarray compare=*) except -1
