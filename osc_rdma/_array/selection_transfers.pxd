cimport numpy as cnp

from osc_rdma._array.selection cimport Selection
from osc_rdma._owners.access cimport Access


cpdef int start(Access access, Selection selection, cnp.ndarray source, cnp.ndarray result, tuple operator=*,
                cnp.ndarray compare=*) except -1
