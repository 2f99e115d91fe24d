from libc.stdint cimport uint32_t, uint64_t

from osc_rdma._transports.ofi.abi cimport fi_fabric_attr, fi_info, fid_domain

ctypedef int (*GetInfo)(uint32_t version, const char *node, const char *service, uint64_t flags, const fi_info *hints,
                        fi_info **found) noexcept nogil
ctypedef fi_info *(*DupInfo)(const fi_info *info) noexcept nogil
ctypedef void (*FreeInfo)(fi_info *info) noexcept nogil
ctypedef int (*OpenFabric)(fi_fabric_attr *options, void *made, void *context) noexcept nogil
ctypedef const char *(*StrError)(int error) noexcept nogil
ctypedef uint32_t (*Version)() noexcept nogil


cdef class Library:
    cdef void *handle
    cdef GetInfo get_info
    cdef DupInfo dup_info
    cdef FreeInfo free_info
    cdef OpenFabric open_fabric
    cdef StrError str_error
    cdef readonly str path
    cdef readonly tuple version

    cdef void *symbol(self, const char *name, const char *version) except NULL
    cdef int check(self, long result, str call) except -1


cdef class Offer:
    cdef Library library
    cdef fi_info *info
    cdef fid_domain *domain  # during `with_domain`
    cdef readonly str provider, fabric, device
    cdef readonly bint delivers
