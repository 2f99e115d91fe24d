"""What the protocols see of a transport: one endpoint for each window and target."""

cimport cython


@cython.final
@cython.freelist(8)
cdef class Atomic:
    """An atomic operation on its way. It outlives an interrupted wait, so that its value is never lost."""


cdef class Endpoint:
    cdef int start(self, Transfer *transfer) except -1:
        """Begin a transfer. Its buffers stay in use until a flush, and the endpoint holds their owners."""
        raise NotImplementedError

    cdef int share(self, Endpoint direct, Transfer *transfer) except -1:
        """Do a large contiguous put or get by `direct`, with the target's help if it has a processor to spare."""
        return direct.start(transfer)

    cdef int flush(self, bint local) except -1:
        """Wait until the transfers begun so far are complete: at the target too, unless `local`."""
        return 0

    cdef int ask(self, bint local) except -1:
        """Send what is batched, and begin what a flush will wait for."""
        return 0

    cdef bint take_rejection(self, i64 *low, i64 *high) noexcept:
        """Report, once, a flushed transfer that the target refused because it was no longer exposed."""
        return False

    cdef Atomic fetch_add(self, Area area, i64 offset, i64 value):
        """Atomics on one endpoint take effect in the order of the calls."""
        raise NotImplementedError

    cdef Atomic compare_swap(self, Area area, i64 offset, i64 expected, i64 value):
        raise NotImplementedError

    cdef i64 finish(self, Atomic atomic) except? -1:
        return atomic.old

    cdef int signal(self, Area area, i64 offset, i64 value, bint ordered) except -1:
        """Add to a word, by the next `send` or flush. If `ordered` (only where `applies`): after all transfers."""
        self.fetch_add(area, offset, value)
        return 0

    cdef bint signal_outcome(self, Area area, i64 offset, i64 failure) except -1:
        """An ordered signal of 1, or of `failure` if the target has refused a transfer. False if that can't be done."""
        return False

    cdef int send(self) except -1:
        """Let what is batched leave now."""
        return 0

    cdef bint look_up(self, Area area, i64 offset, Region *region) except -1:
        """Ask the target for its region at `offset` (only where `applies`)."""
        raise NotImplementedError
