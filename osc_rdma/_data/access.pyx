"""One read or write of spread data: transfers to any of its owners, which are waited for together.

ranks.pyx has the kind for a rank, and worker_access.pyx that for a worker process. This module needs no MPI.
"""

cimport cython

cdef enum:
    MOST_HELD = 16777216  # bytes


@cython.freelist(8)
cdef class Access:
    cdef char *memory_of(self, int rank) except? NULL:
        """The owner's memory, or null if it is not mapped here. What is read there counts only after `wait`."""
        raise NotImplementedError

    cdef int start(self, int rank, Transfer *transfer) except -1:
        """Begin a transfer. The owners of its local spans must hold their memory, and all of its shapes."""
        raise NotImplementedError

    cdef int order(self, int rank) except -1:
        """Complete what this access has begun on one owner."""
        raise NotImplementedError

    cpdef int hold(self, i64 size) except -1:
        """Say that the next transfers will hold so many bytes of temporaries. Past a bound, wait for earlier ones."""
        if self.held + size > MOST_HELD:
            self.wait()
            self.held = 0
        self.held += size
        return 0

    cpdef int push(self) except -1:
        """After the last `start` of an access that overlaps: send what it waits for."""
        return 0

    cpdef bint test(self) except -1:
        """Whether all transfers are complete. This may wait, where a transport can't be asked."""
        self.wait()
        return True

    cpdef int wait(self) except -1:
        """Complete all that this access has begun. It may then begin more."""
        raise NotImplementedError
