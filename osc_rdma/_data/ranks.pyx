"""The owners as a rank reaches them: through a domain, with no epoch. An access waits only for those it touches."""

cimport cython
from cpython.ref cimport PyObject

from osc_rdma._core.domain cimport peer_of
from osc_rdma._core.flush cimport Flush, begin_flush, finish_flush, flush, push_flush, report
from osc_rdma._core.submit cimport start_transfer
from osc_rdma._core.target cimport Peer, mapped_address
from osc_rdma._system.atomics cimport fence, i64, peek
from osc_rdma._transports.endpoint cimport Completion, new_completion
from osc_rdma._transports.transfer cimport GET, MAPPED, NO_CREDIT, Transfer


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
    cdef bint is_held        # `--check` has some of its transfers, and keeps them until the program asks
    cdef dict peers          # the keys: those to flush; or None
    cdef Completion gets     # or None
    cdef bytearray flushes   # one for each of those peers; None until they have begun

    cdef char *memory_of(self, int rank) except? NULL:
        cdef Peer peer = peer_of(self.domain, rank)
        self.mappings = self.domain.memory
        return mapped_address(&peer.target, 0, peer.target.size)

    cdef int start(self, int rank, Transfer *transfer) except -1:
        cdef Peer peer = peer_of(self.domain, rank)
        cdef i64 issued = peek(&peer.target.issued)
        cdef bint follows = self.overlaps and transfer.kind == GET and peer.target.memory != MAPPED
        if follows:
            if self.gets is None:
                self.gets = new_completion(True, self.domain)
            transfer.completion = <PyObject *>self.gets
        start_transfer(peer, transfer)
        self.is_held |= peer.holds_back
        if peek(&peer.target.issued) != issued and not follows:
            if self.peers is None:
                self.peers = {}
            self.peers[peer] = None
        return 0

    cdef int order(self, int rank) except -1:
        cdef Peer peer = peer_of(self.domain, rank)
        return flush(&peer.target, False, True) if self.peers is not None and peer in self.peers else 0

    cdef bint push_flushes(self) except -1:
        """Begin them, unless that has been done. Return whether none is known to be under way."""
        cdef bytearray flushes = self.flushes
        cdef Py_ssize_t index
        cdef bint are_over = True
        peers = self.peers  # held, since another thread may finish the access
        if flushes is None:
            self.domain.require_open()
            flushes = bytearray(len(peers) * sizeof(Flush))
            for index, peer in enumerate(peers):
                begin_flush(<Flush *><char *>flushes + index, &(<Peer>peer).target, False, True)
            self.flushes = flushes
        for index in range(len(peers) if self.overlaps or len(peers) > 1 else 0):
            are_over &= push_flush(<Flush *><char *>flushes + index, True) != NO_CREDIT
        return are_over

    cpdef int wait(self) except -1:
        cdef Py_ssize_t index
        cdef bytearray flushes
        self.end_copies()
        if self.gets is not None:
            self.gets.wait()
        if self.peers is not None and self.flushes is None and not self.domain.is_freed:
            self.push_flushes()
        if self.peers is not None and not self.domain.is_freed:  # `free` has completed all
            peers, flushes = self.peers, self.flushes
            for index in range(len(peers)):
                finish_flush(<Flush *><char *>flushes + index, True)
            self.peers = self.flushes = None
            for peer in peers:
                report(&(<Peer>peer).target, True)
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
        if self.peers is not None and not self.is_held:
            self.push_flushes()
        fence()
        return 0

    cpdef bint test(self) except -1:
        if not (self.domain.is_freed or self.is_held):
            require_usable(self.domain)
            if not (self.gets is None or self.gets.test()) or not (self.peers is None or self.push_flushes()):
                return False
        self.wait()
        return True
