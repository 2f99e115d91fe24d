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
cdef dict by_block = {}  # lists of what is cached
cdef dict by_age = {}    # the keys: the same, the longest unused first
cdef i64 cached_bytes = 0
cdef dict watchers = {}  # for each of NumPy's handlers, ours that stands in front of it; ours stand for themselves
cdef dict allocations = {}  # weak references, by block


@cython.final
@cython.no_gc
cdef class Pinned:
    @property
    def key(self):
        return self.registered.key

    def withdraw(self):
        exposed.remove(self)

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
    if not by_age:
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


def expose(Port port not None, i64 address, i64 size):
    """Open a window's memory to RDMA until `withdraw` and the last reference; or return None."""
    cdef uint64_t access = abi.FI_READ | abi.FI_WRITE | abi.FI_REMOTE_READ | abi.FI_REMOTE_WRITE
    if not port.fabric.is_software and has_room(port.fabric, size) and size <= locked_limit():
        with nogil:  # the card is about to take all these pages, and then they can't move
            huge_pages.merge_now(<char *>address, size)
    pinned = pin(port.fabric, address, address + size, access)
    if pinned is not None:
        exposed.append(pinned)
    return pinned


cdef inline bint covers(Pinned pinned, Fabric *fabric, i64 address, i64 size) noexcept:
    return pinned.start <= address and address + size <= pinned.end and pinned.fabric == fabric


cdef Pinned pinned_for(Fabric *fabric, i64 address, i64 size, object owner, bint is_written):
    """None if the buffer should go through the pool."""
    cdef Pinned pinned
    cdef i64 block = 0, block_size = 0
    for pinned in exposed[-MOST_EXPOSED:] if len(exposed) > MOST_EXPOSED else exposed:
        if covers(pinned, fabric, address, size):
            return pinned
    root = root_of(owner, &block, &block_size)
    if not block <= address <= block + block_size - size:
        root = None
    for pinned in () if root is None else by_block.get(block, ()):
        if covers(pinned, fabric, address, size):
            by_age[pinned] = by_age.pop(pinned)
            return pinned
    if size < WORTH_IT:
        return None
    cdef i64 start = max(address & -GRAIN, block), end = min((address + size + GRAIN - 1) & -GRAIN, block + block_size)
    cdef i64 most = min(<i64>MOST_BYTES, locked_limit() // 4)  # windows and the MPI need their share
    if root is None or end - start > most:
        return pin(fabric, address, address + size, abi.FI_READ if is_written else abi.FI_WRITE)
    while len(by_age) >= MOST_CACHED or cached_bytes + end - start > most:
        evict(next(iter(by_age)))
    pinned = pin(fabric, start, end, abi.FI_READ | abi.FI_WRITE)
    if pinned is not None:
        pinned.block = block
        watch(root, block)
        admit(pinned)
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


cdef int admit(Pinned pinned) except -1:
    global cached_bytes
    by_block.setdefault(pinned.block, []).append(pinned)
    by_age[pinned] = None
    cached_bytes += pinned.end - pinned.start
    return 0


cdef int evict(Pinned pinned) except -1:
    global cached_bytes
    cached_bytes -= pinned.end - pinned.start
    del by_age[pinned]
    by_block[pinned.block].remove(pinned)
    if not by_block[pinned.block]:
        del by_block[pinned.block]
    return 0


cdef void forget(i64 block) noexcept:
    with cython.critical_section(package_lock):
        while block in by_block:
            evict(by_block[block][0])


def empty_cache():
    with cython.critical_section(package_lock):
        while by_age:
            evict(next(iter(by_age)))


cdef int watch(object root, i64 block) except -1:
    """See that the block is forgotten before its memory is freed or moved."""
    def on_end(reference):
        del allocations[block]
        forget(block)

    if type(root) is Allocation:
        if block not in allocations:
            allocations[block] = weakref.ref(root, on_end)
        return 0
    cdef ArrayFields *array = <ArrayFields *>root
    watcher = watchers.get(<object>array.mem_handler) or new_watcher(<object>array.mem_handler)
    Py_INCREF(watcher)
    Py_XDECREF(array.mem_handler)
    array.mem_handler = <PyObject *>watcher
    return 0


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
    forget(<i64>memory)
    return (<Handler *>original).allocator.realloc((<Handler *>original).allocator.ctx, memory, size)


cdef void free(void *original, void *memory, size_t size) noexcept:
    forget(<i64>memory)
    (<Handler *>original).allocator.free((<Handler *>original).allocator.ctx, memory, size)


os.register_at_fork(before=empty_cache)  # some systems keep registered pages from a child
