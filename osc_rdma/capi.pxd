# osc_rdma.h for Cython, which documents all of this. Add osc_rdma.get_include() to the C compiler's include path.

from libc.stdint cimport int64_t

cdef extern from "osc_rdma.h":
    enum: OSC_RDMA_API_VERSION

    ctypedef enum osc_rdma_type:
        OSC_RDMA_INT8, OSC_RDMA_INT16, OSC_RDMA_INT32, OSC_RDMA_INT64
        OSC_RDMA_UINT8, OSC_RDMA_UINT16, OSC_RDMA_UINT32, OSC_RDMA_UINT64
        OSC_RDMA_FLOAT, OSC_RDMA_DOUBLE, OSC_RDMA_FLOAT_COMPLEX, OSC_RDMA_DOUBLE_COMPLEX, OSC_RDMA_BOOL

    ctypedef enum osc_rdma_op:
        OSC_RDMA_SUM, OSC_RDMA_PROD, OSC_RDMA_MIN, OSC_RDMA_MAX, OSC_RDMA_BAND, OSC_RDMA_BOR, OSC_RDMA_BXOR
        OSC_RDMA_LAND, OSC_RDMA_LOR, OSC_RDMA_LXOR, OSC_RDMA_REPLACE, OSC_RDMA_NO_OP

    ctypedef enum osc_rdma_lock_type:
        OSC_RDMA_LOCK_EXCLUSIVE, OSC_RDMA_LOCK_SHARED

    ctypedef struct osc_rdma_win:
        pass

    ctypedef struct osc_rdma_api:
        int version

        osc_rdma_win *(*acquire)(object win) except NULL
        int (*release)(osc_rdma_win *win) except -1

        int (*put)(osc_rdma_win *win, const void *origin, int64_t bytes, int rank, int64_t disp) noexcept nogil
        int (*get)(osc_rdma_win *win, void *origin, int64_t bytes, int rank, int64_t disp) noexcept nogil
        int (*accumulate)(osc_rdma_win *win, const void *origin, int64_t count, osc_rdma_type type, int rank,
                          int64_t disp, osc_rdma_op op) noexcept nogil
        int (*fetch_and_op)(osc_rdma_win *win, const void *origin, void *result, osc_rdma_type type, int rank,
                            int64_t disp, osc_rdma_op op) noexcept nogil
        int (*compare_and_swap)(osc_rdma_win *win, const void *origin, const void *compare, void *result,
                                osc_rdma_type type, int rank, int64_t disp) noexcept nogil

        int (*flush)(osc_rdma_win *win, int rank) noexcept nogil
        int (*flush_local)(osc_rdma_win *win, int rank) noexcept nogil
        int (*flush_all)(osc_rdma_win *win) noexcept nogil
        int (*flush_local_all)(osc_rdma_win *win) noexcept nogil
        int (*sync)(osc_rdma_win *win) noexcept nogil

        int (*lock)(osc_rdma_win *win, int rank, osc_rdma_lock_type type, int assertion) noexcept nogil
        int (*unlock)(osc_rdma_win *win, int rank) noexcept nogil
        int (*lock_all)(osc_rdma_win *win, int assertion) noexcept nogil
        int (*unlock_all)(osc_rdma_win *win) noexcept nogil

        int (*put_notify)(osc_rdma_win *win, const void *origin, int64_t bytes, int rank, int64_t disp,
                          int index) noexcept nogil
        int (*get_notify)(osc_rdma_win *win, void *origin, int64_t bytes, int rank, int64_t disp,
                          int index) noexcept nogil
        int (*get_notify_value)(osc_rdma_win *win, int index, int64_t *found) noexcept nogil
        int (*reset_notify_value)(osc_rdma_win *win, int index, int64_t *found) noexcept nogil
        int (*wait_notify)(osc_rdma_win *win, int index, int64_t value, int64_t *found) noexcept nogil

    const osc_rdma_api *osc_rdma_import() except NULL
