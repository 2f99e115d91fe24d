"""Build layouts from layouts, in time and memory that follow the description and never the number of elements.

Copies are written out as a leaf's runs only where that takes a few runs for each entry of the description. Otherwise
they stay branches, which share the shapes that they repeat. Each function returns a new layout, without an extent.
"""

from libc.stdint cimport INT64_MAX, INT64_MIN
from libc.stdlib cimport malloc, realloc

from osc_rdma._datatypes.layout cimport TYPE_NONE, Operator, Run, Shape, run_at
from osc_rdma._datatypes.reduction cimport element_size
from osc_rdma._datatypes.signature cimport Signature, basic_signature, filling, followed_by, is_same_sequence
from osc_rdma._system.atomics cimport add_overflows

cdef extern from "osc_rdma/_datatypes/kernels.h":
    enum: TYPE_u1

cdef enum:
    SMALL_LEAF = 28  # runs that any leaf may have,
    RUNS_A_BRANCH = 4  # and further ones for each branch that it replaces
    LISTED_FROM = 32  # blocks of one length, from which only their offsets are kept

cdef i64 next_name = 1


cdef int too_large() except -1:
    raise OverflowError("the datatype reaches past 64 bits")


cdef Layout basic(int number, i64 size):
    """One element of the kernels' type `number`; or nothing, if it has no size."""
    cdef Layout layout = Layout.__new__(Layout)
    if size:
        layout.only_run = Run(0, size, 1, 0)
        set_runs(layout, &layout.only_run, 1)
        layout.shape.size = layout.shape.high = size
        layout.shape.element.type, layout.signature = number, basic_signature(number, size)
    return layout


cdef Layout paired(Layout value, Layout index):
    cdef i64 alignment = index.shape.size
    cdef Branch[2] members
    members[0] = Branch(&value.shape, 0, 1, 0, 0)
    members[1] = Branch(&index.shape, (value.shape.size + alignment - 1) // alignment * alignment, 1, 0, 0)
    cdef Layout pair = mixed([value, index], members)
    pair.shape.element.type, pair.shape.element.index = value.shape.element.type, index.shape.element.type
    return pair


cdef Layout with_extent(Layout layout, i64 extent):
    """Finish a new layout."""
    cdef Shape *shape = &layout.shape
    shape.extent = extent
    shape.dense = shape.size and shape.size == shape.length == extent
    return layout


cdef Layout repeated(Layout item, i64 offset, i64 count, i64 stride):
    cdef Branch branch = Branch(&item.shape, offset, count, stride, 0)
    return arranged(item, &branch, 1, None)


cdef Layout scattered(Layout block, const i64 *displacements, i64 count, i64 unit):
    """A shortcut to what `arranged` makes of many copies of one block that mostly lie apart. None for all else."""
    cdef i64 length = block.shape.length, lowest = INT64_MAX, highest = INT64_MIN, touching = 0, uneven = 0, index
    if count < LISTED_FROM or not length or block.shape.size != length:
        return None
    cdef Layout layout = Layout.__new__(Layout)
    cdef i64 *offsets = <i64 *>allocate(layout, count * sizeof(i64))
    for index in range(count):
        if add_overflows(product(displacements[index], unit), block.shape.low, &offsets[index]):
            too_large()
        lowest, highest = min(lowest, offsets[index]), max(highest, offsets[index])
    for index in range(1, count):
        touching += offsets[index] - offsets[index - 1] == length
        uneven |= offsets[index] - offsets[index - 1] != offsets[1] - offsets[0]
    if not uneven or 2 * touching >= count or add_overflows(highest, length, &layout.shape.high):
        return None
    layout.shape.offsets, layout.shape.blocks, layout.shape.length = offsets, count, length
    layout.shape.size, layout.shape.low = product(count, length), lowest
    layout.shape.element, layout.signature = block.shape.element, block.signature
    give_name(&layout.shape)
    return layout


cdef Layout mixed(list items, Branch *branches):
    """A branch for each of `items`, whose basic types may differ."""
    cdef Layout item, first = None
    cdef Signature signature = Signature(0, 0, 1, 0)
    cdef bint same_elements = True, same_signatures = True
    cdef i64 index, size
    for index in range(len(items)):
        item = items[index]
        size = product(item.shape.size, branches[index].count)
        if not size:
            continue
        if first is None:
            first = item
        same_elements &= first.shape.element.type == item.shape.element.type
        same_elements &= first.shape.element.index == item.shape.element.index
        same_signatures &= is_same_sequence(first.signature, item.signature)
        signature = followed_by(signature, filling(item.signature, size))
    if first is None:
        return basic(TYPE_NONE, 0)
    cdef Layout layout = arranged(first, branches, len(items), items)
    if not same_elements:
        layout.shape.element.type = layout.shape.element.index = TYPE_NONE
    if not same_signatures:
        layout.signature = signature
    return layout


cdef Layout arranged(Layout item, Branch *branches, i64 count, list held):
    """Branches of the basic types of `item`. Their shapes are its own, or those of `held`. It reuses `branches`."""
    cdef Layout layout = Layout.__new__(Layout)
    count = drop_empty(branches, count)
    if not count:
        return layout
    layout.shape.element, layout.signature = item.shape.element, item.signature
    measure(&layout.shape, branches, count)
    if count == 1 and fold(branches, &layout.only_run):
        set_runs(layout, &layout.only_run, 1)
        return layout
    cdef i64 runs = count_runs(branches, count, SMALL_LEAF + RUNS_A_BRANCH * count)
    if runs:
        make_leaf(layout, branches, count, runs)
    else:
        layout.held = [item, held]
        keep_branches(layout, branches, count)
    return layout


cdef inline i64 drop_empty(Branch *branches, i64 count) noexcept:
    cdef i64 kept = 0, index
    for index in range(count):
        if branches[index].count > 0 and branches[index].shape.size:
            branches[kept] = branches[index]
            kept += 1
    return kept


cdef inline int measure(Shape *shape, Branch *branches, i64 count) except -1:
    """Find the size and the bounds. Once they fit in 64 bits, so does every offset within them."""
    cdef i64 total = 0, lowest = INT64_MAX, highest = INT64_MIN, index, size, reach, low, high
    cdef Branch *branch
    for index in range(count):
        branch = &branches[index]
        branch.start = total
        if (
            multiply_overflows(branch.count, branch.shape.size, &size) or add_overflows(total, size, &total)
            or multiply_overflows(branch.count - 1, branch.stride, &reach)
            or add_overflows(branch.offset, branch.shape.low, &low) or add_overflows(low, min(reach, 0), &low)
            or add_overflows(branch.offset, branch.shape.high, &high) or add_overflows(high, max(reach, 0), &high)
        ):
            too_large()
        lowest, highest = min(lowest, low), max(highest, high)
    shape.size, shape.low, shape.high = total, lowest, highest
    return 0


cdef inline bint continues(i64 count, i64 stride, i64 next_start) noexcept:
    cdef i64 end
    return not multiply_overflows(count, stride, &end) and end == next_start


cdef inline bint fold(const Branch *branch, Run *run) noexcept:
    """Say a branch as one run, if that is possible."""
    if branch.shape.blocks != 1 or branch.shape.runs == NULL:
        return False
    cdef const Run *inner = branch.shape.runs
    cdef i64 offset = branch.offset + inner.offset
    if inner.count == 1 and (branch.count == 1 or branch.stride == inner.length):
        run[0] = Run(offset, inner.length * branch.count, 1, 0)
    elif inner.count == 1:
        run[0] = Run(offset, inner.length, branch.count, branch.stride)
    elif branch.count == 1 or continues(inner.count, inner.stride, branch.stride):
        run[0] = Run(offset, inner.length, inner.count * branch.count, inner.stride)
    else:
        return False
    return True


cdef i64 count_runs(const Branch *branches, i64 count, i64 most) noexcept:
    """How many runs the branches come to; 0 if that is more than `most`."""
    cdef i64 total = 0, index
    cdef Run run
    for index in range(count):
        if branches[index].shape.branches:
            return 0
        total += 1 if fold(&branches[index], &run) else branches[index].count * branches[index].shape.blocks
        if total > most:
            return 0
    return total


cdef void *allocate(Layout layout, i64 size) except NULL:
    layout.memory = malloc(size)
    if layout.memory == NULL:
        raise MemoryError("no memory for the layout of a datatype")
    return layout.memory


cdef int keep_branches(Layout layout, const Branch *branches, i64 count) except -1:
    cdef Branch *kept = <Branch *>allocate(layout, count * sizeof(Branch))
    cdef i64 index
    for index in range(count):
        kept[index] = shortened(branches[index])
    layout.shape.branches, layout.shape.blocks, layout.shape.length = kept, count, kept.shape.length
    return 0


cdef inline Branch shortened(Branch outer) noexcept:
    """Skip a shape that has only one branch, where one count and stride can say both."""
    if outer.shape.blocks != 1 or outer.shape.branches == NULL:
        return outer
    cdef Branch inner = outer.shape.branches[0]
    if inner.count == 1:
        return Branch(inner.shape, outer.offset + inner.offset, outer.count, outer.stride, outer.start)
    if outer.count == 1 or continues(inner.count, inner.stride, outer.stride):
        return Branch(inner.shape, outer.offset + inner.offset, outer.count * inner.count, inner.stride, outer.start)
    return outer


cdef inline void set_runs(Layout layout, const Run *runs, i64 count) noexcept:
    layout.shape.runs, layout.shape.blocks, layout.shape.length = runs, count, runs.length


cdef int make_leaf(Layout layout, const Branch *branches, i64 branch_count, i64 count) except -1:
    cdef Run *runs = <Run *>allocate(layout, count * sizeof(Run))
    write_out(branches, branch_count, runs)
    if not has_hole(layout.shape.element) and joining_pays(runs, count):
        count = join(runs, count)
    cdef bint uniform = count > 1 and is_uniform(runs, count)
    if uniform and is_evenly_spaced(runs, count):
        runs.count, runs.stride = count, runs[1].offset - runs.offset
        count = 1
    if uniform and count >= LISTED_FROM:
        keep_offsets(layout, count)
    else:
        set_runs(layout, <Run *>shrink(layout, count * sizeof(Run)), count)
    give_name(&layout.shape)
    return 0


cdef inline void give_name(Shape *leaf) noexcept:
    global next_name
    leaf.name = next_name
    next_name += leaf.blocks


cdef void write_out(const Branch *branches, i64 count, Run *run) noexcept:
    cdef const Branch *branch
    cdef i64 index, repeat, block
    for index in range(count):
        branch = &branches[index]
        if fold(branch, run):
            run += 1
            continue
        for repeat in range(branch.count):
            for block in range(branch.shape.blocks):
                run[0] = run_at(branch.shape, block)
                run.offset += branch.offset + repeat * branch.stride
                run += 1


cdef inline bint has_hole(Operator element) noexcept:
    """Such a pair stays two runs, so that a fragment of an even number of runs holds whole pairs."""
    cdef Operator value = element
    value.index = TYPE_NONE
    return 2 * element_size(value) < element_size(element)


cdef inline bint touches(const Run *run, const Run *following) noexcept:
    return run.count == 1 and following.count == 1 and run.offset + run.length == following.offset


cdef bint joining_pays(const Run *runs, i64 count) noexcept:
    """Not if it turns blocks of one length, which have a quicker loop, into nearly as many of several lengths."""
    cdef i64 joined = 1, first_group = 0, index
    cdef bint same_groups = True
    if count < LISTED_FROM or not is_uniform(runs, count):
        return True
    for index in range(1, count):
        if not touches(&runs[index - 1], &runs[index]):
            first_group = first_group or index
            same_groups &= index == joined * first_group
            joined += 1
    return 4 * joined <= count or (same_groups and count == joined * first_group)


cdef i64 join(Run *runs, i64 count) noexcept:
    """Make touching blocks one, and return how many runs are left."""
    cdef i64 last = 0, index
    for index in range(1, count):
        if touches(&runs[last], &runs[index]):
            runs[last].length += runs[index].length
        else:
            last += 1
            runs[last] = runs[index]
    return last + 1


cdef bint is_uniform(const Run *runs, i64 count) noexcept:
    """Whether all are single blocks of one length."""
    cdef i64 index
    for index in range(count):
        if runs[index].count != 1 or runs[index].length != runs.length:
            return False
    return True


cdef bint is_evenly_spaced(const Run *runs, i64 count) noexcept:
    cdef i64 index
    for index in range(2, count):
        if runs[index].offset - runs[index - 1].offset != runs[1].offset - runs.offset:
            return False
    return True


cdef void keep_offsets(Layout layout, i64 count) noexcept:
    """Cut the uniform runs in the layout's memory down to their offsets."""
    cdef i64 *words = <i64 *>layout.memory
    cdef i64 index
    layout.shape.length, layout.shape.blocks = (<Run *>words).length, count
    for index in range(count):
        words[index] = words[index * (sizeof(Run) // sizeof(i64))]
    layout.shape.offsets = <i64 *>shrink(layout, count * sizeof(i64))


cdef void *shrink(Layout layout, i64 size) noexcept:
    cdef void *smaller = realloc(layout.memory, size)
    if smaller:
        layout.memory = smaller
    return layout.memory


cdef bint signatures_match(Layout sent, i64 sent_bytes, Layout received, i64 received_bytes) noexcept:
    """Bytes match anything. When the receiving side is longer, only the sets of basic types are compared."""
    cdef Signature first = sent.signature, second = received.signature
    if first.types == 1ULL << TYPE_u1 or second.types == 1ULL << TYPE_u1:
        return True
    if sent_bytes < received_bytes:
        return first.types & ~second.types == 0
    if is_same_sequence(first, second):
        return True
    return is_same_sequence(filling(first, sent_bytes), filling(second, received_bytes))
