from cpython.list cimport PyList_GET_ITEM

from osc_rdma._core.records cimport Records
from osc_rdma._core.target cimport Target
from osc_rdma._core.window_memory cimport WindowMemory
from osc_rdma._system.atomics cimport i64
from osc_rdma._system.guard cimport Guard
from osc_rdma._system.wait cimport Progress, is_time_to_look, look_at_clock
from osc_rdma._team.board cimport Seat

cdef enum Accumulates:  # as in plan.py
    IN_PLACE
    FRAGMENTS
    NATIVE


cdef class Domain:
    cdef readonly Progress team
    cdef readonly i64 number
    cdef readonly int rank, size
    cdef readonly object terms, plan
    cdef readonly WindowMemory memory
    cdef readonly Records records
    cdef readonly object pool       # of fragments, where the transport needs them
    cdef readonly Guard guard       # held to open and to close transports, and to use counters that those hold
    cdef readonly list held         # clients' objects that own memory which peers reach
    cdef public str closed          # why it can't be used; None while it can
    cdef readonly bint is_freed
    cdef object opened_devices

    cdef list table, dirty
    cdef readonly list touched

    cdef Accumulates accumulates
    cdef bint has_own_atomics       # all atomics go through one transport, even to this rank
    cdef bint drains                # see `Terms`
    cdef bint postpones             # transfers that would wait for their target
    cdef i64 epoch                  # counts the epochs that its client has begun
    cdef i64 requests               # of its client that are unfinished
    cdef bint synchronising         # a thread is in `Fence`, `Start` or `Complete`
    cdef i64 without_gil            # threads that are accumulating on mapped memory, and handles of compiled callers

    cdef Seat seat                  # or None
    cdef object closing             # the vote on it
    cdef object complaint

    cdef Target add(self, int rank)
    cdef Target checked(self, int rank)
    cpdef int require_open(self) except -1
    cdef int begin_synchronising(self) except -1
    cpdef int complete_all(self, bint local) except -1
    cpdef int report_all(self) except -1
    cpdef int agree_to_close(self, check) except -1
    cpdef int close(self, str reason) except -1


cdef inline Target target_of(Domain domain, int rank):
    cdef Target target = <Target>PyList_GET_ITEM(domain.table, rank)
    return target if target is not None else domain.add(rank)


cdef inline int mark_dirty(Domain domain, Target target) except -1:
    """Something has been begun that the next flush must wait for."""
    target.issued += 1
    if not target.is_dirty:
        target.is_dirty = True
        domain.dirty.append(target)
    return 0


cdef inline int keep_mpi_going(Domain domain) except -1:
    """A loop that polls mapped memory never enters the MPI beneath, which may need that to deliver."""
    return look_at_clock(domain.team, domain.has_own_atomics) if is_time_to_look(domain.team) else 0
