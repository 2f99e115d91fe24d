"""The table of functions that osc_rdma.h declares."""

from cpython.pycapsule cimport PyCapsule_New
from cpython.ref cimport Py_DECREF, Py_INCREF

from osc_rdma._compiled cimport windows
from osc_rdma._compiled.handles cimport ACCUMULATE, FETCH, GET, PUT, SWAP, Buffer, Handle, Operation
from osc_rdma._compiled.windows cimport NOT_NOTIFIED, handle_of, operate, synchronise
from osc_rdma._system.atomics cimport i64
from osc_rdma.capi cimport (
    OSC_RDMA_API_VERSION, OSC_RDMA_LOCK_EXCLUSIVE, OSC_RDMA_LOCK_SHARED, osc_rdma_api, osc_rdma_lock_type, osc_rdma_op,
    osc_rdma_type, osc_rdma_win,
)

from mpi4py import MPI

cdef int LOCK_EXCLUSIVE = MPI.LOCK_EXCLUSIVE, LOCK_SHARED = MPI.LOCK_SHARED


cdef osc_rdma_win *acquire(win) except NULL:
    cdef Handle handle = handle_of(win)
    Py_INCREF(handle)
    return <osc_rdma_win *><void *>handle


cdef int release(osc_rdma_win *win) except -1:
    cdef Handle handle = <Handle><void *>win
    Py_DECREF(handle)
    handle.check()
    return 0


cdef inline int run(osc_rdma_win *win, int action, int type, int op, i64 count, const void *origin, const void *compare,
                    void *result, int rank, i64 disp, i64 index) noexcept nogil:
    cdef Operation operation = Operation(
        action, type, op, count,
        Buffer(<char *>origin, NULL), Buffer(<char *>compare, NULL), Buffer(<char *>result, NULL),
    )
    return operate(<Handle><void *>win, &operation, rank, disp, index)


cdef int put(osc_rdma_win *win, const void *origin, i64 size, int rank, i64 disp) noexcept nogil:
    return run(win, PUT, 0, 0, size, origin, NULL, NULL, rank, disp, NOT_NOTIFIED)


cdef int get(osc_rdma_win *win, void *origin, i64 size, int rank, i64 disp) noexcept nogil:
    return run(win, GET, 0, 0, size, NULL, NULL, origin, rank, disp, NOT_NOTIFIED)


cdef int put_notify(osc_rdma_win *win, const void *origin, i64 size, int rank, i64 disp, int index) noexcept nogil:
    return run(win, PUT, 0, 0, size, origin, NULL, NULL, rank, disp, index)


cdef int get_notify(osc_rdma_win *win, void *origin, i64 size, int rank, i64 disp, int index) noexcept nogil:
    return run(win, GET, 0, 0, size, NULL, NULL, origin, rank, disp, index)


cdef int accumulate(osc_rdma_win *win, const void *origin, i64 count, osc_rdma_type type, int rank, i64 disp,
                    osc_rdma_op op) noexcept nogil:
    return run(win, ACCUMULATE, type, op, count, origin, NULL, NULL, rank, disp, NOT_NOTIFIED)


cdef int fetch_and_op(osc_rdma_win *win, const void *origin, void *result, osc_rdma_type type, int rank, i64 disp,
                      osc_rdma_op op) noexcept nogil:
    return run(win, FETCH, type, op, 1, origin, NULL, result, rank, disp, NOT_NOTIFIED)


cdef int compare_and_swap(osc_rdma_win *win, const void *origin, const void *compare, void *result, osc_rdma_type type,
                          int rank, i64 disp) noexcept nogil:
    return run(win, SWAP, type, 0, 1, origin, compare, result, rank, disp, NOT_NOTIFIED)


cdef inline int call(osc_rdma_win *win, int which, i64 first, i64 second, i64 *found) noexcept nogil:
    cdef i64 unused
    return synchronise(<Handle><void *>win, which, first, second, 0, found if found else &unused)


cdef int flush(osc_rdma_win *win, int rank) noexcept nogil:
    return call(win, windows.FLUSH, rank, 0, NULL)


cdef int flush_local(osc_rdma_win *win, int rank) noexcept nogil:
    return call(win, windows.FLUSH_LOCAL, rank, 0, NULL)


cdef int flush_all(osc_rdma_win *win) noexcept nogil:
    return call(win, windows.FLUSH_ALL, 0, 0, NULL)


cdef int flush_local_all(osc_rdma_win *win) noexcept nogil:
    return call(win, windows.FLUSH_LOCAL_ALL, 0, 0, NULL)


cdef int sync(osc_rdma_win *win) noexcept nogil:
    return call(win, windows.SYNC, 0, 0, NULL)


cdef int lock(osc_rdma_win *win, int rank, osc_rdma_lock_type type, int assertion) noexcept nogil:
    cdef int kind = LOCK_EXCLUSIVE if type == OSC_RDMA_LOCK_EXCLUSIVE else -1  # which `Lock` refuses
    if type == OSC_RDMA_LOCK_SHARED:
        kind = LOCK_SHARED
    return synchronise(<Handle><void *>win, windows.LOCK, rank, kind, assertion, NULL)


cdef int unlock(osc_rdma_win *win, int rank) noexcept nogil:
    return call(win, windows.UNLOCK, rank, 0, NULL)


cdef int lock_all(osc_rdma_win *win, int assertion) noexcept nogil:
    return call(win, windows.LOCK_ALL, assertion, 0, NULL)


cdef int unlock_all(osc_rdma_win *win) noexcept nogil:
    return call(win, windows.UNLOCK_ALL, 0, 0, NULL)


cdef int get_notify_value(osc_rdma_win *win, int index, i64 *found) noexcept nogil:
    return call(win, windows.GET_NOTIFY_VALUE, index, 0, found)


cdef int reset_notify_value(osc_rdma_win *win, int index, i64 *found) noexcept nogil:
    return call(win, windows.RESET_NOTIFY_VALUE, index, 0, found)


cdef int wait_notify(osc_rdma_win *win, int index, i64 value, i64 *found) noexcept nogil:
    return call(win, windows.WAIT_NOTIFY, index, value, found)


cdef osc_rdma_api table = osc_rdma_api(
    OSC_RDMA_API_VERSION, acquire, release, put, get, accumulate, fetch_and_op, compare_and_swap,
    flush, flush_local, flush_all, flush_local_all, sync, lock, unlock, lock_all, unlock_all,
    put_notify, get_notify, get_notify_value, reset_notify_value, wait_notify,
)
capsule = PyCapsule_New(&table, "osc_rdma_api", NULL)
