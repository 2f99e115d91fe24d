/* One-sided calls on an osc_rdma.Win, for C and C++ extensions. Nothing is linked.
 *
 * Add osc_rdma.get_include() to the include path, and call osc_rdma_import() once, with the GIL:
 *
 *     const osc_rdma_api *api = osc_rdma_import();            NULL: a Python exception is set
 *     osc_rdma_win *win = api->acquire(python_window);        likewise
 *     Py_BEGIN_ALLOW_THREADS
 *     if (api->put(win, &value, sizeof value, rank, 0) == 0)
 *         api->flush(win, rank);
 *     Py_END_ALLOW_THREADS
 *     if (api->release(win) < 0)                              raises what has failed
 *         return NULL;
 *
 * Only `acquire` and `release` need the GIL. Any number of threads may make the other calls on one handle at once.
 * Those take the GIL when they need it, so no thread may hold it while it waits for them.
 *
 * Each of them means what the method of that name does, and returns 0 or an MPI error class. The handle keeps the first
 * error for `release`. As in MPI, buffers must last until their operation is complete, and displacements count the
 * target's units.
 */
#ifndef OSC_RDMA_H
#define OSC_RDMA_H

#include <Python.h>
#include <stdint.h>

/* Later versions only add to the end of the table and of these lists. */
#define OSC_RDMA_API_VERSION 1

typedef enum {
    OSC_RDMA_INT8, OSC_RDMA_INT16, OSC_RDMA_INT32, OSC_RDMA_INT64,
    OSC_RDMA_UINT8, OSC_RDMA_UINT16, OSC_RDMA_UINT32, OSC_RDMA_UINT64,
    OSC_RDMA_FLOAT, OSC_RDMA_DOUBLE, OSC_RDMA_FLOAT_COMPLEX, OSC_RDMA_DOUBLE_COMPLEX, OSC_RDMA_BOOL
} osc_rdma_type;

typedef enum {
    OSC_RDMA_SUM, OSC_RDMA_PROD, OSC_RDMA_MIN, OSC_RDMA_MAX, OSC_RDMA_BAND, OSC_RDMA_BOR, OSC_RDMA_BXOR,
    OSC_RDMA_LAND, OSC_RDMA_LOR, OSC_RDMA_LXOR, OSC_RDMA_REPLACE, OSC_RDMA_NO_OP
} osc_rdma_op;

typedef enum { OSC_RDMA_LOCK_EXCLUSIVE, OSC_RDMA_LOCK_SHARED } osc_rdma_lock_type;

typedef struct osc_rdma_win osc_rdma_win;

typedef struct {
    int version;

    /* A handle keeps the window's memory mapped. Once the window is freed, its calls fail with ERR_WIN. */
    osc_rdma_win *(*acquire)(PyObject *win);
    int (*release)(osc_rdma_win *win);

    int (*put)(osc_rdma_win *win, const void *origin, int64_t bytes, int rank, int64_t disp);
    int (*get)(osc_rdma_win *win, void *origin, int64_t bytes, int rank, int64_t disp);
    int (*accumulate)(osc_rdma_win *win, const void *origin, int64_t count, osc_rdma_type type, int rank, int64_t disp,
                      osc_rdma_op op);
    int (*fetch_and_op)(osc_rdma_win *win, const void *origin, void *result, osc_rdma_type type, int rank, int64_t disp,
                        osc_rdma_op op);
    int (*compare_and_swap)(osc_rdma_win *win, const void *origin, const void *compare, void *result,
                            osc_rdma_type type, int rank, int64_t disp);

    int (*flush)(osc_rdma_win *win, int rank);
    int (*flush_local)(osc_rdma_win *win, int rank);
    int (*flush_all)(osc_rdma_win *win);
    int (*flush_local_all)(osc_rdma_win *win);
    int (*sync)(osc_rdma_win *win);

    /* `assertion` is 0, or the MPI's own MPI_MODE_NOCHECK. */
    int (*lock)(osc_rdma_win *win, int rank, osc_rdma_lock_type type, int assertion);
    int (*unlock)(osc_rdma_win *win, int rank);
    int (*lock_all)(osc_rdma_win *win, int assertion);
    int (*unlock_all)(osc_rdma_win *win);

    int (*put_notify)(osc_rdma_win *win, const void *origin, int64_t bytes, int rank, int64_t disp, int index);
    int (*get_notify)(osc_rdma_win *win, void *origin, int64_t bytes, int rank, int64_t disp, int index);
    /* These three store the counter's value in `*found`. */
    int (*get_notify_value)(osc_rdma_win *win, int index, int64_t *found);
    int (*reset_notify_value)(osc_rdma_win *win, int index, int64_t *found);
    int (*wait_notify)(osc_rdma_win *win, int index, int64_t value, int64_t *found);
} osc_rdma_api;

static inline const osc_rdma_api *osc_rdma_import(void) {
    PyObject *module = PyImport_ImportModule("osc_rdma._compiled.table");
    PyObject *capsule = module ? PyObject_GetAttrString(module, "capsule") : NULL;
    const osc_rdma_api *api = capsule ? (const osc_rdma_api *)PyCapsule_GetPointer(capsule, "osc_rdma_api") : NULL;
    Py_XDECREF(capsule);
    Py_XDECREF(module);
    if (api && api->version < OSC_RDMA_API_VERSION) {
        PyErr_Format(PyExc_ImportError, "this extension needs version %d of osc_rdma's C interface, which has only %d",
                     OSC_RDMA_API_VERSION, api->version);
        return NULL;
    }
    return api;
}

#endif
