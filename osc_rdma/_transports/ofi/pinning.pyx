"""Registered memory of this process: that of its windows, and a bounded cache for origins' buffers.

The cache can't go stale, since it takes only memory whose end it is certain to hear of: NumPy's own, through the
array's allocator (NEP 49), and that of the shareable heap. It holds no reference to either. Other memory is registered
for one transfer. A registration ends with its last reference, so a transfer in flight keeps its own.
"""

import os
import resource
import weakref
from pathlib import Path

cimport cython
cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_New
from cpython.ref cimport Py_INCREF, Py_XDECREF, PyObject
from libc.stdint cimport uint64_t
from libc.stdlib cimport malloc

from osc_rdma._memory cimport huge_pages, segments
from osc_rdma._memory.numpy_handlers cimport ArrayFields, Handler
from osc_rdma._system.package_lock cimport package_lock
from osc_rdma._transports.ofi cimport abi
from osc_rdma._transports.ofi.fabric cimport Port
from osc_rdma._transports.ofi.posting cimport deregister, has_room, lock, register, unlock

from osc_rdma._memory.heap import Allocation
from osc_rdma._memory.view import View

cnp.import_array()

cdef enum:
    WORTH_IT = 16384  # bytes; fewer are copied sooner than registered
    GRAIN = 1048576   # to which a range is widened, so that neighbouring slices share a registration
    MOST_CACHED = 256
    MOST_BYTES = 1073741824
    MOST_EXPOSED = 64  # that a search looks at

cdef list exposed = []
cdef list cached = []  # the longest unused first
cdef dict watchers = {}  # for each of NumPy's handlers, ours that stands in front of it; ours stand for themselves


@cython.final
@cython.no_gc
cdef class Pinned:
    def __dealloc__(self):
        if self.registered.region and lock():
            deregister(&self.registered)
            unlock()


cdef Pinned pin(Fabric *fabric, i64 start, i64 end, uint64_t access):
    """None if it can't be done, which is usually for the limit on locked memory."""
    cdef Pinned pinned = Pinned.__new__(Pinned)
    pinned.fabric, pinned.start, pinned.end = fabric, start, end
    if start == end or not (fabric.pins_private or segments.holds(start, end - start)):
        return None
    with nogil:
        if lock():
            register(fabric, start, end - start, access, &pinned.registered)
            unlock()
    if pinned.registered.region:
        return pinned
    if not cached:
        return None
    empty_cache()
    return pin(fabric, start, end, access)


def pinned_bytes():
    """What the kernel counts against `ulimit -l` for this process's cards, the MPI's share included."""
    return 1024 * int(Path("/proc/self/status").read_bytes().partition(b"\nVmPin:")[2].split(b"kB")[0] or 0)


def leave_room(Port port not None, i64 reserve):
    """Before the port's first use: keep so many bytes of `ulimit -l` from all of its registrations."""
    cdef i64 left = locked_limit() - pinned_bytes()
    if left >= 0:  # otherwise this process is exempt
        port.fabric.room = left - reserve


def expose(Port port not None, i64 address, i64 size, i64 exposure):
    """Open a window's memory to RDMA until `withdraw`, and return its key; or 0, if that can't be done."""
    cdef uint64_t access = abi.FI_READ | abi.FI_WRITE | abi.FI_REMOTE_READ | abi.FI_REMOTE_WRITE
    if not port.fabric.is_software and has_room(port.fabric, size) and size <= locked_limit():
        with nogil:  # the card is about to take all these pages, and then they can't move
            huge_pages.merge_now(<char *>address, size)
    pinned = pin(port.fabric, address, address + size, access)
    if pinned is not None:
        pinned.holder = exposure
        exposed.append(pinned)
    return 0 if pinned is None else pinned.registered.key


def withdraw(i64 exposure):
    forget(exposed, exposure)


cdef inline bint covers(Pinned pinned, Fabric *fabric, i64 address, i64 size) noexcept:
    return pinned.start <= address and address + size <= pinned.end and pinned.fabric == fabric


cdef Pinned pinned_for(Fabric *fabric, i64 address, i64 size, object owner, bint is_written):
    """None if the buffer should go through the pool."""
    cdef Pinned pinned
    cdef i64 index, block = 0, block_size = 0
    for pinned in exposed[-MOST_EXPOSED:] if len(exposed) > MOST_EXPOSED else exposed:
        if covers(pinned, fabric, address, size):
            return pinned
    for index in reversed(range(len(cached))):
        if covers(<Pinned>cached[index], fabric, address, size):
            cached.append(pinned := cached.pop(index))
            return pinned
    if size < WORTH_IT:
        return None
    root = root_of(owner, &block, &block_size)
    cdef i64 start = max(address & -GRAIN, block), end = min((address + size + GRAIN - 1) & -GRAIN, block + block_size)
    cdef i64 most = min(<i64>MOST_BYTES, locked_limit() // 4)  # windows and the MPI need their share
    if root is None or not block <= address <= block + block_size - size or end - start > most:
        return pin(fabric, address, address + size, abi.FI_READ if is_written else abi.FI_WRITE)
    cdef i64 total = end - start + sum([(<Pinned>each).end - (<Pinned>each).start for each in cached])
    while len(cached) >= MOST_CACHED or total > most:
        total -= (<Pinned>cached[0]).end - (<Pinned>cached[0]).start
        del cached[0]
    pinned = pin(fabric, start, end, abi.FI_READ | abi.FI_WRITE)
    if pinned is not None:
        pinned.holder, pinned.watcher = block, watch(root, block)
        cached.append(pinned)
    return pinned


cdef i64 locked_limit() except -1:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return <i64>1 << 62 if limit < 0 else limit


cdef object root_of(object owner, i64 *block, i64 *size):
    """The array or the allocation that the memory belongs to, with its extent; or None."""
    while True:
        if cnp.PyArray_Check(owner):
            if cnp.PyArray_CHKFLAGS(owner, cnp.NPY_ARRAY_OWNDATA) and (<ArrayFields *>owner).mem_handler:
                block[0], size[0] = <i64>cnp.PyArray_DATA(owner), cnp.PyArray_NBYTES(owner)
                return owner
            owner = <object>cnp.PyArray_BASE(owner) if cnp.PyArray_BASE(owner) else None
        elif type(owner) is tuple:
            owner = (<tuple>owner)[0]
        elif type(owner) is memoryview:
            owner = owner.obj
        elif type(owner) is View:
            owner = owner.owner
        elif type(owner) is Allocation:
            block[0], size[0] = owner.address, owner.size
            return owner
        else:
            return None


cdef void forget(list listed, i64 holder) noexcept:
    cdef i64 index
    with cython.critical_section(package_lock):
        for index in reversed(range(len(listed))):
            if (<Pinned>listed[index]).holder == holder:
                del listed[index]


def empty_cache():
    with cython.critical_section(package_lock):
        cached.clear()


cdef object watch(object root, i64 block):
    """See that the block is forgotten before its memory is freed or moved, for as long as the result is kept."""
    if type(root) is Allocation:
        return weakref.ref(root, lambda reference: forget(cached, block))
    cdef ArrayFields *array = <ArrayFields *>root
    watcher = watchers.get(<object>array.mem_handler) or new_watcher(<object>array.mem_handler)
    Py_INCREF(watcher)
    Py_XDECREF(array.mem_handler)
    array.mem_handler = <PyObject *>watcher
    return None


cdef object new_watcher(object capsule):
    """A handler that is like this one, but tells the cache first. Both stay for good."""
    cdef Handler *original = <Handler *>PyCapsule_GetPointer(capsule, "mem_handler")
    cdef Handler *handler = <Handler *>malloc(sizeof(Handler))
    if handler == NULL:
        raise MemoryError("no memory to watch an array")
    handler[0] = original[0]
    handler.allocator.ctx = original
    handler.allocator.malloc, handler.allocator.calloc = allocate, allocate_zeros
    handler.allocator.realloc, handler.allocator.free = reallocate, free
    watcher = PyCapsule_New(handler, "mem_handler", NULL)
    watchers[capsule] = watchers[watcher] = watcher
    return watcher


cdef void *allocate(void *original, size_t size) noexcept:
    return (<Handler *>original).allocator.malloc((<Handler *>original).allocator.ctx, size)


cdef void *allocate_zeros(void *original, size_t count, size_t size) noexcept:
    return (<Handler *>original).allocator.calloc((<Handler *>original).allocator.ctx, count, size)


cdef void *reallocate(void *original, void *memory, size_t size) noexcept with gil:
    forget(cached, <i64>memory)
    return (<Handler *>original).allocator.realloc((<Handler *>original).allocator.ctx, memory, size)


cdef void free(void *original, void *memory, size_t size) noexcept:
    forget(cached, <i64>memory)
    (<Handler *>original).allocator.free((<Handler *>original).allocator.ctx, memory, size)


os.register_at_fork(before=empty_cache)  # some systems keep registered pages from a child
