"""The transfers of `Rput` and its kin that are under way, each with the generalized request that stands for it."""

cimport cython
from libc.string cimport memcpy

from osc_rdma._system.atomics cimport peek, poke
from osc_rdma._transports.endpoint cimport Part
from osc_rdma._window.requests.generalized cimport HANDLE_SIZE, handle_of

from mpi4py import MPI

from osc_rdma._system.errors import as_error

cdef object NULL_REQUEST = MPI.REQUEST_NULL
cdef dict failed = {}  # the `Generalized` of each `Pending` that has failed, until the next flush of its target

pendings, waited_in, spares = {}, [], []


@cython.final
cdef class Pending:
    cdef int wait_for_transfer(self) except -1:
        try:
            self.completion.wait()
        except MPI.Exception:
            pass  # the request raises it
        return 0

    cdef int wait(self) except -1:
        self.wait_for_transfer()
        return self.complete()

    def wait_in_worker(self):
        waited_in.append(self.domain)
        try:
            self.wait()
        except Exception as error:
            self.fail(error)
        finally:
            waited_in.remove(self.domain)

    cdef int leave_to_thread(self) except -1:
        global polled
        polled += not self.is_polled
        poke(&unpushed, unpushed + (not self.needs_push))
        self.is_polled = self.needs_push = True
        return 0

    cdef void take_from_thread(self) noexcept:
        global polled
        polled -= self.is_polled
        self.is_polled = False

    cdef void count_as_pushed(self) noexcept:
        poke(&unpushed, unpushed - self.needs_push)
        self.needs_push = False

    cdef int push(self) except -1:
        if not self.needs_push:
            return 0
        self.count_as_pushed()
        try:
            return self.completion.push()
        except MPI.Exception as error:
            return self.fail(error)

    cdef int fail(self, error) except -1:
        if self.completion.error is None:
            self.completion.error = as_error(error)
        return self.complete()

    cdef Generalized withdraw(self):
        cdef Generalized generalized = self.generalized
        self.generalized = None
        self.count_as_pushed()
        self.take_from_thread()
        del pendings[self]
        return generalized

    cdef int complete(self) except -1:
        global completing
        if self.generalized is None:
            return 0
        cdef Generalized generalized = self.withdraw()
        if self.completion.error is not None:
            failed[self] = generalized
            count_requests(self.domain, 1)
        completing += 1
        try:
            generalized.complete(self.completion.error)
        finally:
            completing -= 1
            count_requests(self.domain, -1)
        return 0

    cdef int recycle(self, request) except -1:
        """Try to make `request` null, as a wait would. To tell the MPI and start anew costs a small transfer's time."""
        if self.generalized is None or self.completion.error is not None:
            return 0
        if len(spares) >= MOST_SPARES or not self.generalized.stands_behind(request):
            return 0
        spares.append(self.withdraw())
        memcpy(handle_of(request), handle_of(NULL_REQUEST), HANDLE_SIZE)
        count_requests(self.domain, -1)
        return 0


cdef int raise_failures(Domain domain, int rank) except -1:
    """Forget the failures on a rank, or on all if it is negative. Raise the first that its request has not."""
    cdef Pending pending
    error = None
    for pending in list(failed) if failed else ():
        if pending.domain is domain and (rank < 0 or pending.peer.rank == rank):
            count_requests(domain, -1)
            if not peek(&(<Generalized>failed.pop(pending)).outcome.is_told):
                error = pending.completion.error if error is None else error
    if error is not None:
        raise error
    return 0


cdef list all_polled():
    cdef Pending pending
    return [pending for pending in list(pendings) if pending.is_polled] if polled else []


cdef Py_ssize_t complete_finished(list candidates) except -1:
    """Return how many there were. A lane finishes in order, so it is asked no more once it has said no."""
    cdef Pending pending
    cdef Part part
    cdef set stalled = set()
    cdef Py_ssize_t count = 0
    for pending in candidates:
        part = pending.completion.parts
        if stalled and part is not None and (part.endpoint, part.mark.lane) in stalled:
            continue
        if pending.completion.test():
            pending.complete()
            count += 1
        elif (part := pending.completion.parts) is not None:
            stalled.add((part.endpoint, part.mark.lane))
    return count
