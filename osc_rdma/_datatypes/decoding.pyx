"""Turn any MPI datatype into a `Layout`, by decoding its constructors.

Layouts are known by handle. MPI reuses the handle of a freed datatype, but deletes its attributes first; so a derived
datatype is known only while it has an attribute whose deletion makes us forget it.
"""

import functools

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.ref cimport PyObject
from libc.stdint cimport uint32_t, uint64_t

from osc_rdma._datatypes.contents cimport Contents, Handle, contents_of, handle_of, is_committed, release
from osc_rdma._datatypes.layout cimport TYPE_NONE, Branch
from osc_rdma._datatypes.tree cimport arranged, basic, mixed, paired, product, repeated, scattered, with_extent
from osc_rdma._system.atomics cimport i64
from osc_rdma._system.package_lock cimport package_lock

from mpi4py import MPI

from osc_rdma._datatypes import elements
from osc_rdma._system.errors import Error

cdef enum:
    # The effort of decoding, in arguments read.
    CONSTRUCTOR_EFFORT = 16
    ALWAYS_KEPT = 1024

cdef enum:
    RECENT_BITS = 8


cdef struct Recent:
    # Spares the search of `known`, from which the layout is borrowed.
    Handle handle
    PyObject *layout


cdef type Datatype = MPI.Datatype
cdef Handle NULL_HANDLE = handle_of(MPI.DATATYPE_NULL)
cdef int DUP = MPI.COMBINER_DUP, RESIZED = MPI.COMBINER_RESIZED, CONTIGUOUS = MPI.COMBINER_CONTIGUOUS
cdef int VECTOR = MPI.COMBINER_VECTOR, HVECTOR = MPI.COMBINER_HVECTOR
cdef int INDEXED = MPI.COMBINER_INDEXED, HINDEXED = MPI.COMBINER_HINDEXED, STRUCT = MPI.COMBINER_STRUCT
cdef int INDEXED_BLOCK = MPI.COMBINER_INDEXED_BLOCK, HINDEXED_BLOCK = MPI.COMBINER_HINDEXED_BLOCK
cdef int SUBARRAY = MPI.COMBINER_SUBARRAY, DARRAY = MPI.COMBINER_DARRAY, ORDER_C = MPI.ORDER_C
cdef int UNDISTRIBUTED = MPI.DISTRIBUTE_NONE, CYCLIC = MPI.DISTRIBUTE_CYCLIC, DEFAULT = MPI.DISTRIBUTE_DFLT_DARG

cdef dict known = {}, predefined = {}  # layouts by handle; the second has some of the first
cdef Recent[1 << RECENT_BITS] recent
cdef object keyval = None
cdef uint32_t lottery = 0

bfloat16 = with_extent(basic(elements.BFLOAT16, 2), 2)


cdef inline Recent *recent_at(Handle handle) noexcept:
    return &recent[<uint64_t>handle * 0x9E3779B97F4A7C15ULL >> (64 - RECENT_BITS)]


@cython.final
@cython.internal
cdef class Witness:
    """The attribute of a derived datatype that is known. Only the datatype holds it."""

    cdef Handle handle

    def __dealloc__(self):
        with cython.critical_section(package_lock):
            recent_at(self.handle).layout = NULL
            known.pop(self.handle, None)


cdef Layout known_layout(object datatype):
    """None if the datatype must be decoded. It must be an `MPI.Datatype`."""
    cdef Handle handle = handle_of(datatype)
    cdef Recent *entry = recent_at(handle)
    if entry.layout and entry.handle == handle:
        return <Layout>entry.layout
    layout = known.get(handle)
    if layout is not None:
        entry[0] = Recent(handle, <PyObject *>layout)
    return <Layout>layout


cpdef Layout decode(object datatype, object comm, bint keep=False):
    """`comm` is any communicator that returns its errors: a program that uses only sessions has no predefined one.

    With `keep`, the datatype is known from now on. Otherwise it may be.
    """
    if not isinstance(datatype, Datatype) or handle_of(datatype) == NULL_HANDLE:
        raise Error(MPI.ERR_TYPE, "the datatype is null")
    cdef Contents contents = contents_of(handle_of(datatype))
    if contents.is_predefined:
        return predefined_layout(datatype)
    if not is_committed(contents.handle, comm):
        raise Error(MPI.ERR_TYPE, "the datatype is not committed")
    cdef i64 effort = 0
    cdef Layout layout = decode_nest(contents, &effort)
    return keep_known(datatype, layout) if keep or is_worth_keeping(effort) else layout


cdef Layout keep_known(object datatype, Layout layout):
    global keyval
    cdef Witness witness = Witness.__new__(Witness)
    witness.handle = handle_of(datatype)
    if keyval is None:
        keyval = MPI.Datatype.Create_keyval()
    datatype.Set_attr(keyval, witness)
    return known.setdefault(witness.handle, layout)  # another thread may have been quicker


cdef inline bint is_worth_keeping(i64 effort) noexcept:
    """An attribute costs several times what a small datatype does to decode, and many datatypes are used only once.

    So the chance of getting one grows with the effort. A datatype that lives on soon has its turn.
    """
    global lottery
    lottery = lottery * 1664525u + 1013904223u
    return (lottery >> 16) % ALWAYS_KEPT < effort


cdef Layout predefined_layout(object datatype):
    cdef Layout layout
    members = elements.pair_members(datatype)
    if members:
        layout = paired(predefined_layout(members[0]), predefined_layout(members[1]))
    else:
        layout = basic(elements.basic_type(datatype), datatype.size)
    handle = handle_of(datatype)
    return predefined.setdefault(handle, known.setdefault(handle, with_extent(layout, datatype.extent)))


@functools.cache
def parts_keep_their_handles():
    """Open MPI hands out a new copy of a part each time. There, nothing tells that two parts are the same."""
    part = MPI.BYTE.Create_contiguous(2)
    whole = part.Create_contiguous(2)
    found = whole.decode()[0]
    same = found.handle == part.handle
    for each in (found, whole, part):
        each.Free()
    return same


cdef Layout decode_nest(Contents contents, i64 *effort):
    """Parts first, without recursion: a nest may be deeper than any stack."""
    cdef dict decoded = None  # the derived parts so far, by handle
    cdef Contents part
    cdef Layout layout
    cdef Handle handle
    while True:
        if contents.parts_taken == contents.part_count:
            layout = with_extent(construct(contents), contents.extent)
            effort[0] += CONSTRUCTOR_EFFORT + contents.count
            if contents.whole is None:
                return layout
            if parts_keep_their_handles():
                decoded = decoded or {}
                decoded[contents.handle] = layout
            contents = contents.whole
            contents.items.append(layout)
            continue
        handle = contents.take_part()
        layout = predefined.get(handle)
        if layout is None and decoded and handle in decoded:
            release(handle)
            layout = decoded[handle]
        if layout is not None:
            contents.items.append(layout)
            continue
        part = contents_of(handle)
        if part.is_predefined:
            contents.items.append(predefined_layout(MPI.Datatype.fromhandle(handle)))
        else:
            release(handle)
            part.whole = contents
            contents = part


cdef Layout construct(Contents contents):
    """The layout that a constructor makes of the layouts of its parts."""
    if not contents.items:
        return basic(TYPE_NONE, 0)
    cdef Layout item = contents.items[0]
    cdef const i64 *numbers = contents.numbers
    cdef i64 extent = item.shape.extent, stride
    cdef int combiner = contents.combiner
    if combiner == SUBARRAY:
        return subarray(contents, item)
    if combiner == DUP or combiner == RESIZED:
        return repeated(item, 0, 1, 0)
    if combiner == CONTIGUOUS:
        return repeated(item, 0, numbers[0], extent)
    if combiner == VECTOR or combiner == HVECTOR:
        stride = product(numbers[2], extent) if combiner == VECTOR else numbers[2]
        return repeated(repeated(item, 0, numbers[1], extent), 0, numbers[0], stride)
    if combiner in (INDEXED, HINDEXED, INDEXED_BLOCK, HINDEXED_BLOCK, STRUCT):
        return listed(contents, item)
    if combiner == DARRAY:
        return distributed_array(contents, item)
    raise Error(MPI.ERR_TYPE, f"datatypes made by combiner {combiner} are not supported")


cdef Layout listed(Contents contents, Layout item):
    """The constructors that take a displacement for each block."""
    cdef i64 count = contents.numbers[0], index
    cdef const i64 *lengths = contents.numbers + 1
    cdef const i64 *displacements = contents.numbers + contents.count - count
    cdef bint has_one_length = contents.combiner in (INDEXED_BLOCK, HINDEXED_BLOCK)
    cdef i64 unit = item.shape.extent if contents.combiner in (INDEXED, INDEXED_BLOCK) else 1
    if has_one_length:
        layout = scattered(repeated(item, 0, lengths[0], item.shape.extent), displacements, count, unit)
        if layout is not None:
            return layout
    cdef bytes room = PyBytes_FromStringAndSize(NULL, count * sizeof(Branch))
    cdef Branch *branches = <Branch *><char *>room
    for index in range(count):
        if contents.combiner == STRUCT:
            item = contents.items[index]
        branches[index].shape, branches[index].stride = &item.shape, item.shape.extent
        branches[index].offset = product(displacements[index], unit)
        branches[index].count = lengths[0 if has_one_length else index]
    if contents.combiner == STRUCT:
        return mixed(contents.items, branches)
    return arranged(item, branches, count, None)


cdef Layout subarray(Contents contents, Layout item):
    cdef i64 axes = contents.numbers[0], stride = item.shape.extent, turn, axis
    cdef i64 order = contents.numbers[1 if contents.is_large else 1 + 3 * axes]
    cdef const i64 *sizes = contents.numbers + (2 if contents.is_large else 1)
    cdef const i64 *subsizes = sizes + axes
    cdef const i64 *starts = subsizes + axes
    for turn in range(axes):
        axis = axes - 1 - turn if order == ORDER_C else turn
        item = repeated(item, product(starts[axis], stride), subsizes[axis], stride)
        stride = product(stride, sizes[axis])
    return item


cdef Layout distributed_array(Contents contents, Layout item):
    cdef i64 rank = contents.numbers[1], axes = contents.numbers[2], stride = item.shape.extent
    cdef const i64 *kinds = contents.numbers + (3 if contents.is_large else 3 + axes)
    cdef const i64 *lengths = kinds + axes
    cdef const i64 *grid = lengths + axes
    cdef const i64 *sizes = grid + axes + 1 if contents.is_large else contents.numbers + 3
    cdef i64 order = grid[axes], turn, axis, later, coordinate, length
    for turn in range(axes):
        axis = axes - 1 - turn if order == ORDER_C else turn
        coordinate = rank
        for later in range(axis + 1, axes):
            coordinate //= grid[later]
        coordinate %= grid[axis]
        length = lengths[axis]
        if kinds[axis] == CYCLIC and length == DEFAULT:
            length = 1
        elif kinds[axis] == UNDISTRIBUTED or length == DEFAULT:
            length = (sizes[axis] + grid[axis] - 1) // grid[axis]
        item = dealt(item, stride, sizes[axis], coordinate * length, length, grid[axis] * length)
        stride = product(stride, sizes[axis])
    return item


cdef Layout dealt(Layout item, i64 stride, i64 size, i64 first, i64 length, i64 period):
    """Of `size` items `stride` apart, `length` in each `period`, from the `first`. The last block may be short."""
    if first >= size:
        return basic(TYPE_NONE, 0)
    cdef i64 blocks = (size - first + period - length) // period  # whole ones
    cdef i64 rest = first + blocks * period
    cdef Layout block = repeated(item, 0, min(length, size), stride)
    cdef Layout whole = repeated(block, product(first, stride), blocks, product(min(period, size), stride))
    cdef Branch[2] branches
    branches[0] = Branch(&whole.shape, 0, 1, 0, 0)
    branches[1] = Branch(&item.shape, product(min(rest, size), stride), size - rest, stride, 0)
    return arranged(item, branches, 2, [whole])
