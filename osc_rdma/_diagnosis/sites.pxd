from osc_rdma._system.atomics cimport i64


cdef class Site:
    cdef readonly i64 key  # names it to other ranks
    cdef i64 uses, events  # counts of its operations, and of its synchronisations


cdef Site find_site(bint *polls)
cpdef Site current_site()


cdef inline bint is_careful_turn(i64 count) noexcept:
    """`--check` spares no cost on a line's first turns, and on ever fewer later ones."""
    return count <= 16 or count & (count - 1) == 0
