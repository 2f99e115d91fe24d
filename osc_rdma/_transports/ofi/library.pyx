"""Open libfabric at run time, and ask what it offers. It is never closed. Failures are OSError."""

import os

cimport cython
from libc.errno cimport EINVAL, ENODATA, ENOMEM
from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcpy, strdup
from posix.dlfcn cimport RTLD_NOW, dlerror, dlopen

from osc_rdma._transports.ofi cimport abi
from osc_rdma._transports.ofi.posting cimport close_object

cdef extern from "<dlfcn.h>" nogil:
    ctypedef struct Dl_info:
        const char *dli_fname
    int dladdr(const void *address, Dl_info *place)
    void *dlvsym(void *handle, const char *name, const char *version)

cdef enum:
    MAJOR = 1
    MINOR = 17
    BEST_MINOR = 18  # to a program that asks for less, efa gives no RDMA on its older cards
    FEWEST_ENTRIES = 8192  # of rxm's queue: for its 4,096 receives, and all that we send at once

cdef uint32_t (*get_version)() noexcept nogil
cdef const char *(*str_error)(int error) noexcept nogil
cdef int (*get_info)(uint32_t version, const char *node, const char *service, uint64_t flags, const fi_info *hints,
                     fi_info **found) noexcept nogil
cdef fi_info *(*dup_info)(const fi_info *info) noexcept nogil
cdef void (*free_info)(fi_info *info) noexcept nogil
cdef int (*open_fabric)(abi.fi_fabric_attr *options, void *made, void *context) noexcept nogil
cdef abi.fi_ops_domain unpatched  # see `with_shorter_queues`


def load(name):
    """Return its version and its path, as text. A bare file name gives the copy that is loaded already, if one is."""
    cdef Dl_info place
    cdef void *handle = dlopen(os.fsencode(name), RTLD_NOW)
    if handle == NULL:
        raise OSError(os.fsdecode(dlerror()))
    bind(<void **>&get_version, handle, "fi_version", "FABRIC_1.0")
    bind(<void **>&str_error, handle, "fi_strerror", "FABRIC_1.0")
    dladdr(<void *>str_error, &place)
    path = os.path.normpath(os.fsdecode(place.dli_fname))
    description = f"libfabric {get_version() >> 16}.{get_version() & 0xffff} ({path})"
    if get_version() < MAJOR << 16 | MINOR:
        raise OSError(f"{description} is older than {MAJOR:d}.{MINOR:d}")
    # These versions of the symbols take the structures of abi.pxd.
    bind(<void **>&get_info, handle, "fi_getinfo", "FABRIC_1.3")
    bind(<void **>&dup_info, handle, "fi_dupinfo", "FABRIC_1.3")
    bind(<void **>&free_info, handle, "fi_freeinfo", "FABRIC_1.3")
    bind(<void **>&open_fabric, handle, "fi_fabric", "FABRIC_1.1")
    return description


cdef int bind(void **function, void *handle, const char *name, const char *version) except -1:
    cdef void *found = dlvsym(handle, name, version)
    if found == NULL:
        raise OSError(os.fsdecode(dlerror()))
    memcpy(function, &found, sizeof(found))
    return 0


cdef int check(long result, str call) except -1:
    if result < 0:
        advice = " (see ulimit -l)" if result == -ENOMEM else ""
        raise OSError(-result, f"{call} failed: {os.fsdecode(str_error(-result))}{advice}")
    return 0


def offers(str provider, str source):
    """What the provider has that can serve, best first. With `source`, an endpoint listens only on that address.

    A write must be known to have arrived: the provider says so, or else orders a read behind it.
    """
    return query(provider, abi.FI_EP_RDM, source, True) or query(provider, abi.FI_EP_RDM, source, False)


@cython.final
cdef class Offer:
    """A provider on one device. If it `delivers`, a write's completion says that the target's memory has the data."""

    def __dealloc__(self):
        if self.info:
            free_info(self.info)

    cdef int open_domain(self, fid_fabric **fabric, fid_domain **domain) except -1:
        """The caller closes those of the two that are no longer null, after a failure too."""
        check(open_fabric(self.info.fabric_attr, fabric, NULL), "fi_fabric")
        return check(fabric[0].ops.domain(fabric[0], self.info, domain, NULL), "fi_domain")

    def with_domain(self, step):
        """Return `step()`, during which a domain is open."""
        cdef fid_fabric *fabric = NULL
        try:
            self.open_domain(&fabric, &self.domain)
            return step()
        finally:
            close_object(self.domain)
            close_object(fabric)
            self.domain = NULL

    def with_shorter_queues(self, step):
        """Return `step()`, during which rxm can open on a small card; or None, if no provider lies beneath it there.

        rxm asks the card for 128 entries for each of 1,024 peers, and fails without them; a small card has 32,767. It
        reads a lower FI_UNIVERSE_SIZE only at the library's first use, which may have been the MPI's. So the function
        with which it opens that queue is replaced, in the one table that all domains of the provider beneath share.
        """
        cdef Offer core

        def patched_step():
            unpatched.cq_open = core.domain.ops.cq_open
            core.domain.ops.cq_open = open_shorter_queue
            try:
                return step()
            finally:
                core.domain.ops.cq_open = unpatched.cq_open

        for core in query(self.provider.partition(";")[0], abi.FI_EP_MSG, None, False):
            if core.device == self.device:
                return core.with_domain(patched_step)


cdef int open_shorter_queue(void *domain, abi.fi_cq_attr *asked, void *made, void *context) noexcept nogil:
    cdef abi.fi_cq_attr options = asked[0]
    cdef int status = unpatched.cq_open(domain, &options, made, context)
    while status == -EINVAL and options.size >= 2 * FEWEST_ENTRIES:
        options.size //= 2
        status = unpatched.cq_open(domain, &options, made, context)
    return status


cdef list query(str provider, int kind, str source, bint delivers):
    cdef bytes name = os.fsencode(provider), node = (source or "").encode()
    cdef fi_info *found = NULL
    cdef fi_info *hints = dup_info(NULL)
    if hints == NULL:
        raise MemoryError("no memory to query libfabric")
    hints.caps = abi.FI_MSG | abi.FI_RMA
    if provider == "efa":  # or it opens the provider shm too, and has no descriptor. Its card still reaches neighbours
        hints.caps |= <uint64_t>1 << abi.FI_REMOTE_COMM_BIT
    hints.mode = <uint64_t>1 << abi.FI_CONTEXT_BIT | <uint64_t>1 << abi.FI_CONTEXT2_BIT
    hints.ep_attr.type = kind
    hints.fabric_attr.prov_name = strdup(name)
    hints.domain_attr.threading = abi.FI_THREAD_DOMAIN
    hints.domain_attr.resource_mgmt = abi.FI_RM_ENABLED
    # The agent gives progress. A thread of the provider's own more than doubles the latency.
    hints.domain_attr.data_progress = hints.domain_attr.control_progress = abi.FI_PROGRESS_MANUAL
    hints.domain_attr.mr_mode = (
        abi.FI_MR_LOCAL | abi.FI_MR_VIRT_ADDR | abi.FI_MR_ALLOCATED | abi.FI_MR_PROV_KEY | abi.FI_MR_ENDPOINT
    )
    if delivers:
        hints.tx_attr.op_flags = abi.FI_DELIVERY_COMPLETE
    else:
        hints.tx_attr.msg_order = abi.FI_ORDER_RAW
    cdef uint32_t version = min(get_version(), <uint32_t>(MAJOR << 16 | BEST_MINOR))
    cdef int result = get_info(version, <char *>node if node else NULL, NULL, <uint64_t>bool(node) << abi.FI_SOURCE_BIT,
                               hints, &found)
    free_info(hints)
    if result == -ENODATA:
        return []
    check(result, "fi_getinfo")
    try:
        return offers_in(found, delivers)
    finally:
        free_info(found)


cdef list offers_in(const fi_info *info, bint delivers):
    cdef list usable = []
    cdef Offer offer
    while info:
        offer = Offer.__new__(Offer)
        offer.delivers = delivers
        offer.provider = os.fsdecode(info.fabric_attr.prov_name)
        offer.fabric = os.fsdecode(info.fabric_attr.name)
        offer.device = os.fsdecode(info.domain_attr.name)
        offer.info = dup_info(info)
        if offer.info == NULL:
            raise MemoryError("no memory to query libfabric")
        if offer.provider == "efa":  # it adds these to each operation's own flags, and would have every send answered
            offer.info.tx_attr.op_flags = 0
        if info.domain_attr.mr_key_size <= sizeof(uint64_t):
            usable.append(offer)
        info = info.next
    return usable
