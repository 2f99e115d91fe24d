from osc_rdma._core.domain cimport Domain, keep_mpi_going
from osc_rdma._data.access cimport Access


cdef class RankOwners:
    cdef readonly Domain domain

    cpdef Access begin(self, bint overlaps=*)


cdef inline int require_usable(Domain domain) except -1:
    """Also gives MPI its turn. Other threads may run meanwhile, so the domain is looked at again."""
    if domain.closed is None:
        keep_mpi_going(domain)
    return 0 if domain.closed is None else domain.require_open()
