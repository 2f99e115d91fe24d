"""Open libfabric at run time, and ask what it offers. It is never closed."""

import os

cimport cython
from libc.errno cimport ENODATA, ENOMEM
from libc.string cimport strdup
from posix.dlfcn cimport RTLD_NOW, dlerror, dlopen

from osc_rdma._transports.ofi cimport abi

cdef extern from "<dlfcn.h>" nogil:
    ctypedef struct Dl_info:
        const char *dli_fname
    int dladdr(const void *address, Dl_info *place)
    void *dlvsym(void *handle, const char *name, const char *version)

cdef enum:
    MAJOR = 1
    MINOR = 17
    BEST_MINOR = 18  # to a program that asks for less, efa gives no RDMA on its older cards


@cython.final
cdef class Library:
    """A bare file name gives the copy that the process has loaded already, if it has one. Failures are OSError."""

    def __init__(self, name):
        cdef Dl_info place
        self.handle = dlopen(os.fsencode(name), RTLD_NOW)
        if self.handle == NULL:
            raise OSError(os.fsdecode(dlerror()))
        cdef uint32_t version = (<Version>self.symbol("fi_version", "FABRIC_1.0"))()
        self.version = version >> 16, version & 0xffff
        self.str_error = <StrError>self.symbol("fi_strerror", "FABRIC_1.0")
        dladdr(<void *>self.str_error, &place)
        self.path = os.path.normpath(os.fsdecode(place.dli_fname))
        if self.version < (MAJOR, MINOR):
            raise OSError(f"{self} is older than {MAJOR:d}.{MINOR:d}")
        # These versions of the symbols take the structures of abi.pxd.
        self.get_info = <GetInfo>self.symbol("fi_getinfo", "FABRIC_1.3")
        self.dup_info = <DupInfo>self.symbol("fi_dupinfo", "FABRIC_1.3")
        self.free_info = <FreeInfo>self.symbol("fi_freeinfo", "FABRIC_1.3")
        self.open_fabric = <OpenFabric>self.symbol("fi_fabric", "FABRIC_1.1")

    def __str__(self):
        return f"libfabric {self.version[0]}.{self.version[1]} ({self.path})"

    cdef void *symbol(self, const char *name, const char *version) except NULL:
        cdef void *found = dlvsym(self.handle, name, version)
        if found == NULL:
            raise OSError(os.fsdecode(dlerror()))
        return found

    cdef int check(self, long result, str call) except -1:
        if result < 0:
            advice = " (see ulimit -l)" if result == -ENOMEM else ""
            raise OSError(-result, f"{call} failed: {os.fsdecode(self.str_error(-result))}{advice}")
        return 0

    def offers(self, str provider, str source=None):
        """What the provider has that can serve, best first. With `source`, an endpoint listens only on that address.

        A write must be known to have arrived: the provider says so, or else orders a read behind it.
        """
        cdef int kind = abi.FI_EP_RDM
        return query(self, provider, kind, source, True) or query(self, provider, kind, source, False)

    def connected_offers(self, str provider):
        """Those of the kind that rxm builds on."""
        return query(self, provider, abi.FI_EP_MSG, None, False)


@cython.final
cdef class Offer:
    """A provider on one device. If it `delivers`, a write's completion says that the target's memory has the data."""

    def __dealloc__(self):
        if self.info:
            self.library.free_info(self.info)

    def with_domain(self, step):
        """Return `step()`, during which a domain is open."""
        cdef abi.fid_fabric *fabric
        self.library.check(self.library.open_fabric(self.info.fabric_attr, &fabric, NULL), "fi_fabric")
        try:
            self.library.check(fabric.ops.domain(fabric, self.info, &self.domain, NULL), "fi_domain")
            try:
                return step()
            finally:
                self.domain.fid.ops.close(self.domain)
        finally:
            fabric.fid.ops.close(fabric)


cdef list query(Library library, str provider, int kind, str source, bint delivers):
    cdef bytes name = os.fsencode(provider), node = (source or "").encode()
    cdef fi_info *found = NULL
    cdef fi_info *hints = library.dup_info(NULL)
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
    cdef int minor = BEST_MINOR if library.version >= (MAJOR, BEST_MINOR) else MINOR
    cdef int result = library.get_info(MAJOR << 16 | minor, <char *>node if node else NULL, NULL,
                                       <uint64_t>bool(node) << abi.FI_SOURCE_BIT, hints, &found)
    library.free_info(hints)
    if result == -ENODATA:
        return []
    library.check(result, "fi_getinfo")
    try:
        return offers_in(library, found, delivers)
    finally:
        library.free_info(found)


cdef list offers_in(Library library, const fi_info *info, bint delivers):
    cdef list offers = []
    cdef Offer offer
    while info:
        offer = Offer.__new__(Offer)
        offer.library, offer.delivers = library, delivers
        offer.provider = os.fsdecode(info.fabric_attr.prov_name)
        offer.fabric = os.fsdecode(info.fabric_attr.name)
        offer.device = os.fsdecode(info.domain_attr.name)
        offer.info = library.dup_info(info)
        if offer.info == NULL:
            raise MemoryError("no memory to query libfabric")
        if offer.provider == "efa":  # it adds these to each operation's own flags, and would have every send answered
            offer.info.tx_attr.op_flags = 0
        if info.domain_attr.mr_key_size <= sizeof(uint64_t):
            offers.append(offer)
        info = info.next
    return offers
