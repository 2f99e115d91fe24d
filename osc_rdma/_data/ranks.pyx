"""The owners as a rank reaches them: through a domain, with no epoch. An access waits only for those it touches."""

cimport cython
from cpython.ref cimport PyObject

from osc_rdma._core.domain cimport target_of
from osc_rdma._core.target cimport Target, flush, mapped_address, raise_completed
from osc_rdma._core.transfers cimport perform
from osc_rdma._system.atomics cimport fence, i64, peek
from osc_rdma._transports.endpoint cimport Completion, new_completion
from osc_rdma._transports.transfer cimport GET, Transfer


@cython.final
cdef class RankOwners:
    def __init__(self, Domain domain not None):
        self.domain = domain

    cpdef Access begin(self, bint overlaps=False):
        """If it `overlaps`, the access is pushed, and waited for later."""
        require_usable(self.domain)
        cdef RankAccess access = RankAccess.__new__(RankAccess)
        access.domain, access.rank, access.overlaps = self.domain, self.domain.rank, overlaps
        return access


@cython.final
@cython.internal
@cython.no_gc
cdef class RankAccess(Access):
    """An overlapping access follows its gets one by one. All other transfers end by a flush of their targets."""

    cdef Domain domain
    cdef object mappings     # of the domain, while the caller may be copying without the GIL; or None
    cdef bint overlaps
    cdef dict targets        # those to flush, or None. Once the flush has begun, each has what it will have completed
    cdef Completion gets     # or None
    cdef Completion flushes  # None until they have begun

    cdef char *memory_of(self, int rank) except? NULL:
        cdef Target target = target_of(self.domain, rank)
        self.mappings = self.domain.memory
        return mapped_address(target, 0, target.size)

    cdef int start(self, int rank, Transfer *transfer) except -1:
        cdef Target target = target_of(self.domain, rank)
        cdef i64 issued = peek(&target.issued)
        if self.overlaps and transfer.kind == GET and not target.mapped:
            if self.gets is None:
                self.gets = new_completion(True, self.domain)
            transfer.completion = <PyObject *>self.gets
            return perform(self.domain, target, transfer)
        perform(self.domain, target, transfer)
        if peek(&target.issued) != issued:
            if self.targets is None:
                self.targets = {}
            self.targets[target] = 0
        return 0

    cdef int order(self, int rank) except -1:
        cdef Target target = target_of(self.domain, rank)
        return flush(target, False) if self.targets is not None and target in self.targets else 0

    cdef int begin_flushes(self) except -1:
        cdef Completion flushes = new_completion(False, None)
        cdef Target target
        self.domain.require_open()
        self.targets = {target: target.begin_flush(flushes) for target in self.targets}
        self.flushes = flushes
        return 0

    cdef int drain(self) except -1:
        cdef Target target
        cdef Completion flushes
        self.end_copies()
        if self.gets is not None:
            self.gets.wait()
        if self.targets is not None and not self.domain.is_freed:  # `free` has completed all
            if self.flushes is None:
                self.begin_flushes()
            targets, flushes = self.targets, self.flushes
            flushes.wait()
            self.targets = self.flushes = None
            for target, issued in targets.items():
                raise_completed(target, issued)
                target.report()
        fence()  # stores on mapped memory are visible before anything that this rank loads next
        return 0

    cdef inline int end_copies(self) except -1:
        """Raise in a forked child, and if another thread has freed the memory under them."""
        cdef bint has_copied = self.mappings is not None
        self.mappings = None
        if self.domain.closed is not None and (has_copied or not self.domain.is_freed):
            self.domain.require_open()
        return 0

    cpdef int push(self) except -1:
        self.end_copies()
        if self.gets is not None:
            self.gets.push()
        if self.targets is not None:
            self.begin_flushes()
            self.flushes.push()
        fence()
        return 0

    cpdef bint test(self) except -1:
        if not self.domain.is_freed:
            require_usable(self.domain)
            if not (is_finished(self.gets) and is_finished(self.flushes)):
                return False
        self.drain()
        return True


cdef inline bint is_finished(Completion completion) except -1:
    return completion is None or completion.test()
