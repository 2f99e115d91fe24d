from cpython.list cimport PyList_GET_ITEM
from cpython.ref cimport PyObject

from osc_rdma._core.peer_table cimport PeerTable
from osc_rdma._core.target cimport Target
from osc_rdma._core.window_memory cimport WindowMemory
from osc_rdma._system cimport spin_lock
from osc_rdma._system.atomics cimport fetch_add, i64, load, poke, release
from osc_rdma._system.guard cimport Guard
from osc_rdma._system.wait cimport Progress, is_time_to_look, look_at_clock
from osc_rdma._team.shm_collectives cimport BarrierSlot

cdef enum Accumulates:  # as in plan.py
    IN_PLACE
    FRAGMENTS
    NATIVE


cdef class Domain:
    cdef readonly Progress team
    cdef readonly i64 number
    cdef readonly int rank, size
    cdef readonly object spec, plan
    cdef readonly WindowMemory memory
    cdef readonly PeerTable peers
    cdef readonly object pool       # of fragments, where the transport needs them
    cdef readonly Guard guard       # held to open and to close transports, and to use counters that those hold
    cdef readonly list held         # clients' objects that own memory which peers reach
    cdef public str closed          # why it can't be used; None while it can
    cdef readonly bint is_freed
    cdef object opened_devices
    cdef readonly object fences     # its client's `Fences` and `Locks`, or None
    cdef object locks
    cdef public object observer     # None, or what makes `Target.observer` by `for_target`, and ends by `close`

    cdef list table
    cdef PyObject *first_dirty      # of the targets that a flush of all must look at; borrowed from the table
    cdef i64 dirty_lock
    cdef readonly list touched

    cdef Accumulates accumulates
    cdef bint has_own_atomics       # all atomics go through one transport, even to this rank
    cdef bint drains                # see `WindowSpec`
    cdef bint defers                # transfers that would wait for their target
    cdef i64 epoch                  # counts the epochs that its client has begun
    cdef i64 requests               # of its client that are unfinished, or whose failure a flush may have to raise
    cdef bint synchronising         # a thread is in `Fence`, `Start` or `Complete`
    cdef i64 without_gil            # threads that are accumulating on mapped memory, and handles of compiled callers

    cdef BarrierSlot slot           # or None
    cdef readonly object closing    # the barrier of `agree_to_close`, while that lasts
    cdef object complaint           # this rank's reason not to close

    cdef Target add(self, int rank)
    cdef Target checked(self, int rank)
    cpdef int require_open(self) except -1
    cdef int begin_synchronising(self) except -1
    cdef list dirty(self)
    cdef bint is_alone_dirty(self, Target target) noexcept
    cdef void drop_completed(self) noexcept nogil
    cpdef int complete_all(self, bint local) except -1
    cpdef int report_all(self) except -1
    cpdef int agree_to_close(self, check) except -1
    cdef int refuse_to_close(self) except -1
    cpdef int close(self, str reason) except -1


cdef inline Target target_of(Domain domain, int rank):
    cdef Target target = <Target>PyList_GET_ITEM(domain.table, rank)
    return target if target is not None else domain.add(rank)


cdef inline void mark_dirty(Domain domain, Target target) noexcept nogil:
    """Something has been begun that the next flush must wait for."""
    # Sequentially consistent, like the two steps of `drop_completed`: it sees our count, or we see the target dropped.
    fetch_add(&target.issued, 1)
    if load(&target.is_dirty):
        return
    spin_lock.lock(&domain.dirty_lock)
    if not target.is_dirty:
        poke(<i64 *>&target.next_dirty, <i64>domain.first_dirty)
        poke(<i64 *>&domain.first_dirty, <i64><PyObject *>target)
        release(&target.is_dirty, 1)  # last: whoever sees this finds the list not empty
    spin_lock.unlock(&domain.dirty_lock)


cdef inline int keep_mpi_going(Domain domain) except -1:
    """A loop that polls mapped memory never enters the MPI beneath, which may need that to deliver."""
    return look_at_clock(domain.team, domain.has_own_atomics) if is_time_to_look(domain.team) else 0
