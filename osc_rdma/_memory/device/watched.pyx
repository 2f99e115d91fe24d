"""Words in host memory on which streams wait. Their pages are registered with the driver until `close`."""

import contextlib

cimport cython

from mpi4py import MPI

from osc_rdma._memory.device import driver


@cython.final
cdef class WatchedWords:
    """`block` has whole pages."""

    def __init__(self, Gpu gpu not None, block):
        self.gpu, self.block, self.addresses, self.tickets = gpu, block, {}, {}
        flags = driver.api().CU_MEMHOSTREGISTER_PORTABLE | driver.api().CU_MEMHOSTREGISTER_DEVICEMAP
        with driver.within(gpu.context):
            driver.call("cuMemHostRegister", block.address, block.size, flags)

    cdef int add_wait(self, Stream stream, i64 offset, i64 value, owner) except -1:
        cdef Gpu gpu = stream.gpu
        if gpu not in self.addresses:
            gpu.load_kernels()  # which would wait for all streams, and so for what our next launch may be needed for
            with driver.within(gpu.context):
                self.addresses[gpu] = int(driver.call("cuMemHostGetDevicePointer", self.block.address, 0))
        self.tickets[stream] = stream.add_step(NULL, self.addresses[gpu] + offset, value, (self, owner))
        return 0

    cdef int wait(self, Progress progress) except -1:
        """Until the streams have passed their waits, or have failed, which their next transfer will report."""
        for stream, ticket in list(self.tickets.items()):
            with contextlib.suppress(MPI.Exception):
                (<Stream>stream).wait(ticket, progress)
            if self.tickets.get(stream) == ticket:
                del self.tickets[stream]
        return 0

    cdef int close(self) except -1:
        with contextlib.suppress(MPI.Exception), driver.within(self.gpu.context):
            driver.call("cuMemHostUnregister", self.block.address)
        return 0
