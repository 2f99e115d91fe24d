# How the server hands requests to a GPU. It never waits for one, and never touches its memory.
# Puts and gets come as accumulates of bytes, since no endpoint carries those past the server.

from osc_rdma._datatypes.layout cimport Fragment
from osc_rdma._system.atomics cimport i64
from osc_rdma._transports.messages.format cimport Request
from osc_rdma._transports.transfer cimport Status

cdef enum:
    DEVICE_EXPOSURE = -1  # as the size of an `Exposure`, whose address is then that of a `DeviceExposure`
    DEVICE_FAILED = -4    # as the size of a link's last reply, whose number is then the driver's status
    DEVICE_ERRORS = 100000  # that status is added to this, in place of the link's error number


cdef struct DeviceWork:
    # What one link has under way. All zeros: nothing.
    Device *device
    i64 ticket
    const char *result  # of the request at the link's head, which has been begun
    int status          # the driver's, after FAILED


cdef struct Device:
    # It lasts as long as the process. LOCK_BUSY: call again. Only `begin` may answer OUT_OF_RANGE.
    Status (*begin)(const DeviceExposure *exposure, DeviceWork *work, const Request *request, const Fragment *fragment,
                    const char *data) noexcept nogil
    Status (*poll)(DeviceWork *work) noexcept nogil
    void (*drop_result)(DeviceWork *work) noexcept nogil


cdef struct DeviceExposure:
    # Requests give absolute addresses.
    Device *device
    i64 address, size
    i64 bounce, bounce_size  # device memory that neighbours fill and empty
