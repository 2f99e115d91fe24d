from osc_rdma._core.domain cimport Domain
from osc_rdma._diagnosis.epoch_checks cimport EpochChecks


cdef Domain observe(Domain domain, comm, bint is_written)
cdef EpochChecks checks_for(Domain domain)
