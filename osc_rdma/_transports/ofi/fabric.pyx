"""Open a fabric: an endpoint with its queue of completions, and a small pool of registered memory.

It belongs to the process, serves all windows, and once in use stays open until the process ends.
"""

import select

cimport cython
from libc.errno cimport errno
from libc.stdint cimport uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memset
from posix.mman cimport MAP_ANONYMOUS, MAP_FAILED, MAP_SHARED, PROT_READ, PROT_WRITE, mmap, munmap

from osc_rdma._transports.messages.authentication cimport block_of
from osc_rdma._transports.ofi cimport abi, channels
from osc_rdma._transports.ofi.library cimport check
from osc_rdma._transports.ofi.posting cimport (
    LONGEST_NAME, OPERATIONS, READ, RECEIVE, RECEIVES, SEGMENT, SEGMENTS, SEND, SMALL, WRITE, Operation,
    close_object, deregister, lock, new_operation, pump, recycle, register, submit, unlock,
)
from osc_rdma._transports.ofi.serving cimport serve_too

from osc_rdma._system.limits import refusal

cdef enum:
    QUIET_TRIES = 8

cdef size_t POOL = SEGMENTS * SEGMENT + OPERATIONS * sizeof(Operation)
# The flag with which rxm keeps its own memory out of the cache of `verbs`. An MPI that has used libfabric first leaves
# that cache on, and may take the hooks that it relies on. It then hands out registrations of pages that are gone.
cdef uint64_t UNCACHED = <uint64_t>1 << 60


@cython.final
cdef class Port:
    """`identity` names this process, and `secret` is what origins must know. Failures are OSError.

    The last three arguments are the fields of `Fabric`; `patience` is in seconds.
    """

    def __init__(self, Offer offer not None, i64 identity, bytes secret, double patience, bint is_software,
                 bint pins_private):
        channels.own_secret = block_of(secret)
        cdef Fabric *fabric = <Fabric *>calloc(1, sizeof(Fabric))
        if fabric == NULL:
            raise MemoryError("no memory for a fabric")
        fabric.name.identity, fabric.patience = identity, <i64>(patience * 1e9)
        fabric.is_software, fabric.pins_private = is_software, pins_private
        note_limits(fabric, offer)
        try:
            self.name = open_endpoint(fabric, offer)
            make_pool(fabric)
        except BaseException:
            close_all(fabric)
            free(fabric)
            raise
        self.fabric, self.offer = fabric, offer
        serve_too(fabric)

    @property
    def terms(self):
        """What must be the same at both ends."""
        return self.offer.provider, len(self.name), self.fabric.modes & abi.FI_MR_VIRT_ADDR

    def read_after_writes(self):
        """From now on, whatever the provider says of its writes."""
        if lock():
            self.fabric.delivers = False
            unlock()

    def close(self):
        """Give the card's resources back. No memory may be exposed, and the port must not be used again."""
        if lock():
            channels.fail_all(self.fabric)
            close_all(self.fabric)
            unlock()

    def counts(self):
        """The work so far: operations posted, copies through the pool for RDMA, and registrations."""
        cdef const Fabric *fabric = self.fabric
        return {
            "sends": fabric.counts[<int>SEND], "writes": fabric.counts[<int>WRITE], "reads": fabric.counts[<int>READ],
            "copies": fabric.staged, "registrations": fabric.registrations,
        }


cdef void note_limits(Fabric *fabric, Offer offer):
    cdef const abi.fi_info *info = offer.info
    cdef size_t key_size = info.domain_attr.mr_key_size or sizeof(uint64_t)
    cdef size_t largest = min(info.ep_attr.max_msg_size, <size_t>1 << 30)
    fabric.modes, fabric.delivers = info.domain_attr.mr_mode, offer.delivers
    # cxi would do it at each post. Before 2.2 it refuses a read-only page, and a refused post loses the peer.
    fabric.registers_origin = fabric.modes & abi.FI_MR_LOCAL or offer.provider == "cxi"
    fabric.backs_off, fabric.room = offer.provider == "efa", <i64>1 << 62
    fabric.key_mask = <uint64_t>-1 >> (65 - 8 * key_size)  # without the top bit, which some providers keep
    fabric.registration_flags = UNCACHED if offer.provider.startswith("verbs") else 0
    fabric.inject_size = min(info.tx_attr.inject_size, <size_t>SMALL)
    fabric.largest = largest if offer.delivers else min(largest, info.ep_attr.max_order_raw_size)


cdef bytes open_endpoint(Fabric *fabric, Offer offer):
    """Return its address."""
    cdef abi.fi_av_attr table
    cdef size_t size = LONGEST_NAME
    # On cxi this sizes the card's queue of unexpected messages too, which sites set by FI_CXI_DEFAULT_CQ_SIZE.
    cdef size_t entries = 0 if offer.provider == "cxi" else 2 * OPERATIONS
    if fabric.largest < SMALL:
        raise OSError(f"its largest message is {fabric.largest} bytes")
    memset(&table, 0, sizeof(table))
    table.type = offer.info.domain_attr.av_type
    offer.open_domain(&fabric.fabric, &fabric.domain)
    check(fabric.domain.ops.av_open(fabric.domain, &table, &fabric.addresses, NULL), "fi_av_open")
    check(open_queue(fabric, entries, abi.FI_WAIT_FD) and open_queue(fabric, entries, abi.FI_WAIT_NONE), "fi_cq_open")
    check(fabric.domain.ops.endpoint(fabric.domain, offer.info, &fabric.endpoint, NULL), "fi_endpoint")
    cdef abi.fid_ep *endpoint = fabric.endpoint
    check(endpoint.fid.ops.bind(endpoint, fabric.addresses, 0), "fi_ep_bind")
    check(endpoint.fid.ops.bind(endpoint, fabric.completions, abi.FI_SEND | abi.FI_RECV), "fi_ep_bind")
    check(endpoint.fid.ops.control(endpoint, abi.FI_ENABLE, NULL), "fi_enable")
    if fabric.fd >= 0 and not can_sleep(fabric):
        fabric.fd = -1
    check(endpoint.cm.getname(endpoint, fabric.name.address, &size), "fi_getname")
    return fabric.name.address[:size]


cdef bint can_sleep(Fabric *fabric) except -1:
    """While nothing is posted. A descriptor that is ready even then, as cxi's before 2.1, would make the agent spin."""
    descriptor = select.poll()
    descriptor.register(fabric.fd, select.POLLIN)
    for _ in range(QUIET_TRIES):
        if fabric.fabric.ops.trywait(fabric.fabric, &fabric.completions, 1) == 0 and not descriptor.poll(0):
            return True
        pump(fabric)
    return False


cdef int open_queue(Fabric *fabric, size_t entries, int wait) noexcept:
    cdef abi.fi_cq_attr options
    memset(&options, 0, sizeof(options))
    options.size, options.format, options.wait_obj = entries, abi.FI_CQ_FORMAT_MSG, wait
    cdef int status = fabric.domain.ops.cq_open(fabric.domain, &options, &fabric.completions, NULL)
    if status:
        fabric.completions = NULL
    elif wait == abi.FI_WAIT_NONE or fabric.completions.fid.ops.control(fabric.completions, abi.FI_GETWAIT, &fabric.fd):
        fabric.fd = -1
    return status


cdef int make_pool(Fabric *fabric) except -1:
    """Shared pages stay where they are at a fork."""
    cdef char *pool = <char *>mmap(NULL, POOL, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0)
    cdef Operation *operations = <Operation *>(pool + SEGMENTS * SEGMENT)
    cdef int index, status = 0
    if pool == MAP_FAILED:
        raise refusal(errno, "make a pool for the fabric")
    if fabric.modes & abi.FI_MR_LOCAL:
        status = register(fabric, <i64>pool, POOL, abi.FI_SEND | abi.FI_RECV | abi.FI_READ | abi.FI_WRITE, &fabric.pool)
    if status:
        munmap(pool, POOL)
        check(status, f"registering a pool of {POOL >> 10} KiB")
    for index in range(OPERATIONS):
        operations[index].segment = pool + index * SEGMENT if index < SEGMENTS else NULL
        recycle(fabric, &operations[index])
    fabric.self.fabric = fabric
    for _ in range(RECEIVES):
        receive = new_operation(fabric, SEGMENT)
        receive.verb, receive.peer, receive.finish = RECEIVE, &fabric.self, channels.on_receive
        submit(receive)
    return 0


cdef void close_all(Fabric *fabric) noexcept:
    close_object(fabric.endpoint)  # first, since its receives use the pool
    fabric.endpoint = NULL
    deregister(&fabric.pool)
    close_object(fabric.completions)
    close_object(fabric.addresses)
    close_object(fabric.domain)
    close_object(fabric.fabric)
