"""How a buffer outlives its call: whoever still needs it keeps its owner, and lets go once the transfer is complete.

Any thread may let go. One without the GIL leaves a Python object as an orphan, for the next that has it.
"""

cimport cython
from libc.stdlib cimport free, malloc

from osc_rdma._system.atomics cimport compare_swap, exchange, fetch_add, peek

cdef extern from "Python.h" nogil:  # for callers that have the GIL
    void Py_INCREF(void *thing)
    void Py_DECREF(void *thing)

cdef enum:
    HEAD = 16  # bytes before a block, which count its references


cdef struct Orphan:
    void *owner
    Orphan *next


cdef i64 orphans = 0  # the address of the newest
cdef Keeper blocks = Keeper(hold_block, let_go_of_block)


cdef Kept keep(void *owner, const Keeper *keeper) noexcept nogil:
    if owner and keeper:
        keeper.hold(owner)
    elif owner:
        Py_INCREF(owner)
    return Kept(owner, keeper)


cdef void let_go(Kept kept, bint has_gil) noexcept nogil:
    """This may run any code, so the caller must hold no lock."""
    cdef Orphan *orphan
    if kept.owner == NULL:
        return
    if kept.keeper:
        kept.keeper.let_go(kept.owner)
    elif has_gil:
        Py_DECREF(kept.owner)
    elif (orphan := <Orphan *>malloc(sizeof(Orphan))) != NULL:
        orphan[0] = Orphan(kept.owner, <Orphan *>peek(&orphans))
        while compare_swap(&orphans, <i64>orphan.next, <i64>orphan) != <i64>orphan.next:
            orphan.next = <Orphan *>peek(&orphans)


cdef void collect_orphans() noexcept nogil:
    """For a caller that has the GIL."""
    cdef Orphan *orphan = <Orphan *>exchange(&orphans, 0) if peek(&orphans) else NULL
    cdef Orphan found
    while orphan:
        found = orphan[0]
        free(orphan)
        Py_DECREF(found.owner)
        orphan = found.next


cdef Kept new_block(i64 size) noexcept nogil:
    """Room for an answer that may arrive after an interrupt. Its `owner` is its address; null if there is no memory."""
    cdef char *block = <char *>malloc(HEAD + size)
    if block == NULL:
        return Kept(NULL, &blocks)
    (<i64 *>block)[0] = 1
    return Kept(block + HEAD, &blocks)


cdef void hold_block(void *block) noexcept nogil:
    fetch_add(<i64 *>(<char *>block - HEAD), 1)


cdef void let_go_of_block(void *block) noexcept nogil:
    if fetch_add(<i64 *>(<char *>block - HEAD), -1) == 1:
        free(<char *>block - HEAD)


@cython.final
@cython.internal
@cython.freelist(8)
cdef class Reference:
    cdef Kept kept

    def __dealloc__(self):
        let_go(self.kept, True)


cdef object as_object(void *owner, const Keeper *keeper):
    """A Python object that keeps the owner."""
    cdef Reference reference = Reference.__new__(Reference)
    reference.kept = keep(owner, keeper)
    return reference
