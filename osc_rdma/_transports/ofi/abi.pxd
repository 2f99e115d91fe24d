# The part of libfabric's binary interface that `ofi` uses, as of its version 1.17. Later versions only append.
# Names are libfabric's own, so that a test can compare each with the real headers. A structure that libfabric allocates
# may end early here. A name that ends in _BIT is the number of that flag's bit.

from libc.stdint cimport uint32_t, uint64_t

cdef enum:  # capabilities, kinds of access, and the flags of an operation
    FI_MSG = 0x2
    FI_RMA = 0x4
    FI_READ = 0x100
    FI_WRITE = 0x200
    FI_RECV = 0x400
    FI_SEND = 0x800
    FI_REMOTE_READ = 0x1000
    FI_REMOTE_WRITE = 0x2000
    FI_COMPLETION = 0x1000000
    FI_INJECT = 0x2000000
    FI_INJECT_COMPLETE = 0x4000000
    FI_TRANSMIT_COMPLETE = 0x8000000
    FI_DELIVERY_COMPLETE = 0x10000000
    FI_CONTEXT2_BIT = 52
    FI_REMOTE_COMM_BIT = 52
    FI_SOURCE_BIT = 57
    FI_CONTEXT_BIT = 59

cdef enum:  # modes of registration
    FI_MR_LOCAL = 0x4
    FI_MR_VIRT_ADDR = 0x10
    FI_MR_ALLOCATED = 0x20
    FI_MR_PROV_KEY = 0x40
    FI_MR_ENDPOINT = 0x200

cdef enum:
    FI_ORDER_RAW = 0x2
    FI_EP_MSG = 1
    FI_EP_RDM = 3
    FI_THREAD_DOMAIN = 3
    FI_PROGRESS_MANUAL = 2
    FI_RM_ENABLED = 2
    FI_CQ_FORMAT_MSG = 2
    FI_WAIT_NONE = 0
    FI_WAIT_FD = 3
    FI_GETWAIT = 5
    FI_ENABLE = 6
    FI_EAVAIL = 259
    FI_ENOKEY = 266
    FI_ERRNO_OFFSET = 256


cdef struct fi_tx_attr:
    uint64_t caps, mode, op_flags, msg_order, comp_order
    size_t inject_size, size


cdef struct fi_ep_attr:
    int type
    uint32_t protocol, protocol_version
    size_t max_msg_size, msg_prefix_size, max_order_raw_size


cdef struct fi_domain_attr:
    void *domain
    char *name
    int threading, control_progress, data_progress, resource_mgmt, av_type, mr_mode
    size_t mr_key_size


cdef struct fi_fabric_attr:
    void *fabric
    char *name
    char *prov_name


cdef struct fi_info:
    fi_info *next
    uint64_t caps, mode
    uint32_t addr_format
    size_t src_addrlen, dest_addrlen
    void *src_addr
    void *dest_addr
    void *handle
    fi_tx_attr *tx_attr
    void *rx_attr
    fi_ep_attr *ep_attr
    fi_domain_attr *domain_attr
    fi_fabric_attr *fabric_attr


cdef struct fi_av_attr:
    int type, rx_ctx_bits
    size_t count, ep_per_node
    const char *name
    void *map_addr
    uint64_t flags


cdef struct fi_cq_attr:
    size_t size
    uint64_t flags
    int format, wait_obj, signaling_vector, wait_cond
    void *wait_set


cdef struct fi_context2:
    (void *)[8] internal


cdef struct fi_cq_msg_entry:
    void *op_context
    uint64_t flags
    size_t len


cdef struct fi_cq_err_entry:
    void *op_context
    uint64_t flags
    size_t len
    void *buf
    uint64_t data, tag
    size_t olen
    int err, prov_errno
    void *err_data
    size_t err_data_size


cdef struct fi_msg:
    const void *msg_iov
    void **desc
    size_t iov_count
    uint64_t addr
    void *context
    uint64_t data


cdef struct fi_rma_iov:
    uint64_t addr
    size_t len
    uint64_t key


cdef struct fi_msg_rma:
    const void *msg_iov
    void **desc
    size_t iov_count
    uint64_t addr
    const fi_rma_iov *rma_iov
    size_t rma_iov_count
    void *context
    uint64_t data


# Every object opens with a `fid`, and has tables of functions. Those that take an object take it as a plain pointer.

cdef struct fi_ops:
    size_t size
    int (*close)(void *subject) noexcept nogil
    int (*bind)(void *subject, void *other, uint64_t flags) noexcept nogil
    int (*control)(void *subject, int command, void *argument) noexcept nogil


cdef struct fid:
    size_t fclass
    void *context
    fi_ops *ops


cdef struct fi_ops_fabric:
    size_t size
    int (*domain)(void *fabric, fi_info *info, void *made, void *context) noexcept nogil
    void *passive_ep
    void *eq_open
    void *wait_open
    int (*trywait)(void *fabric, void *queues, int count) noexcept nogil


cdef struct fid_fabric:
    fid fid
    fi_ops_fabric *ops


cdef struct fi_ops_domain:
    size_t size
    int (*av_open)(void *domain, fi_av_attr *options, void *made, void *context) noexcept nogil
    int (*cq_open)(void *domain, fi_cq_attr *options, void *made, void *context) noexcept nogil
    int (*endpoint)(void *domain, fi_info *info, void *made, void *context) noexcept nogil


cdef struct fi_ops_mr:
    size_t size
    int (*reg)(void *domain, const void *memory, size_t size, uint64_t access, uint64_t offset, uint64_t key,
               uint64_t flags, void *made, void *context) noexcept nogil


cdef struct fid_domain:
    fid fid
    fi_ops_domain *ops
    fi_ops_mr *mr


cdef struct fid_mr:
    fid fid
    void *mem_desc
    uint64_t key


cdef struct fi_ops_av:
    size_t size
    int (*insert)(void *av, const void *names, size_t count, uint64_t *addresses, uint64_t flags,
                  void *context) noexcept nogil


cdef struct fid_av:
    fid fid
    fi_ops_av *ops


cdef struct fi_ops_cq:
    size_t size
    ssize_t (*read)(void *cq, void *entries, size_t count) noexcept nogil
    void *readfrom
    ssize_t (*readerr)(void *cq, fi_cq_err_entry *entry, uint64_t flags) noexcept nogil


cdef struct fid_cq:
    fid fid
    fi_ops_cq *ops


cdef struct fi_ops_cm:
    size_t size
    void *setname
    int (*getname)(void *endpoint, void *name, size_t *size) noexcept nogil


cdef struct fi_ops_msg:
    size_t size
    ssize_t (*recv)(void *endpoint, void *memory, size_t size, void *descriptor, uint64_t source,
                    void *context) noexcept nogil
    void *recvv
    void *recvmsg
    void *send
    void *sendv
    ssize_t (*sendmsg)(void *endpoint, const fi_msg *message, uint64_t flags) noexcept nogil


cdef struct fi_ops_rma:
    size_t size
    void *read
    void *readv
    ssize_t (*readmsg)(void *endpoint, const fi_msg_rma *message, uint64_t flags) noexcept nogil
    void *write
    void *writev
    ssize_t (*writemsg)(void *endpoint, const fi_msg_rma *message, uint64_t flags) noexcept nogil


cdef struct fid_ep:
    fid fid
    void *ops
    fi_ops_cm *cm
    fi_ops_msg *msg
    fi_ops_rma *rma
