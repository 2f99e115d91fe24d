"""A forked child's copy of the *private* blocks: those that stand in for a program's ordinary memory.

The kernel can't copy them on write, since the parent's pages must stay those that its peers map. So the child reads
what has been touched into memory of its own, and `fork` returns in the parent only then. A block for which there is no
room becomes inaccessible: the child never sees later values, and one that doesn't need the block runs on.
"""

import os

from libc.errno cimport EINTR, ENXIO, errno
from libc.stdio cimport snprintf
from posix.fcntl cimport O_CLOEXEC
from posix.mman cimport (
    MAP_ANONYMOUS, MAP_FAILED, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, PROT_NONE, PROT_READ, PROT_WRITE, mmap,
)
from posix.unistd cimport STDERR_FILENO, _exit, close, lseek, pread, read, write

from osc_rdma._memory cimport segments
from osc_rdma._memory.segments cimport Own
from osc_rdma._system.linux cimport pipe2, pthread_atfork, set_errno

from osc_rdma._system import limits

cdef extern from "<unistd.h>" nogil:
    enum: SEEK_DATA, SEEK_HOLE

cdef extern from * nogil:
    """
    static __thread struct osc_fork { int runs_hooks, copies, ends[2]; } osc_this_fork;

    static int osc_is_in_subprocess(void) {
        PyThreadState *running = Py_IsInitialized() ? _PyThreadState_UncheckedGet() : NULL;
        PyObject *globals = running && running == PyGILState_GetThisThreadState() ? PyEval_GetGlobals() : NULL;
        PyObject *name = globals ? PyDict_GetItemString(globals, "__name__") : NULL;
        return name && PyUnicode_Check(name) && !PyUnicode_CompareWithASCIIString(name, "subprocess");
    }
    """
    struct Fork "osc_fork":
        bint runs_hooks  # of Python, which a fork by C code doesn't
        bint copies
        int[2] ends      # of a pipe, on which the child says that it has its copy; negative if there is none
    Fork this_fork "osc_this_fork"  # one for each thread
    bint is_in_subprocess "osc_is_in_subprocess"()

cdef enum:
    STEP = 16777216  # bytes that are copied between two looks at the limits

cdef Walk walk_blocks = NULL
cdef const i64 *private_count = NULL
cdef i64 margin = 0
cdef i64 copied = 0, withheld = 0, next_look = STEP  # bytes


cdef void take_at_fork(Walk walk, const i64 *private_blocks, i64 spare) noexcept:
    """Call this once. `spare` is the memory that may be taken without a look at the limits."""
    global walk_blocks, private_count, margin
    walk_blocks, private_count, margin = walk, private_blocks, spare
    pthread_atfork(before_fork, in_parent, in_child)  # later than that of `segments`, so `in_child` comes after its own
    os.register_at_fork(before=_note_hooks, after_in_child=_copy_within_limits)


def _note_hooks():
    this_fork.runs_hooks = True


cdef void before_fork() noexcept nogil:
    """`subprocess` holds its caller until the child has become another program, so that needs no copy."""
    this_fork.copies = private_count[0] and not segments.forked and not is_in_subprocess()
    if this_fork.copies and pipe2(this_fork.ends, O_CLOEXEC):
        this_fork.ends[0] = this_fork.ends[1] = -1


cdef void in_parent() noexcept nogil:
    """The pipe also ends if the child dies, or if there is none."""
    cdef int error = errno  # of the fork
    cdef char done
    if this_fork.copies:
        close(this_fork.ends[1])
        while read(this_fork.ends[0], &done, 1) < 0 and errno == EINTR:
            pass
        close(this_fork.ends[0])
    this_fork.runs_hooks = this_fork.copies = False
    set_errno(error)


cdef void in_child() noexcept nogil:
    if not this_fork.runs_hooks:
        copy_blocks()


def _copy_within_limits():
    copy_blocks()
    this_fork.runs_hooks = False


cdef void copy_blocks() noexcept nogil:
    cdef char[256] text
    if not this_fork.copies:
        return
    this_fork.copies = False
    walk_blocks(clear_segment)
    walk_blocks(restore_block)
    if withheld:
        write(STDERR_FILENO, text, snprintf(
            text, sizeof(text), "osc_rdma: the limits on memory or open files leave a forked child no room to copy "
            "%lld bytes of shareable memory; it gets SIGSEGV if it touches them\n", <long long>withheld,
        ))
    write(this_fork.ends[1], b"", 1)
    close(this_fork.ends[0])
    close(this_fork.ends[1])


cdef inline bint map_zeros(char *start, i64 size, int access) noexcept nogil:
    return mmap(start, size, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE, -1, 0) != MAP_FAILED


cdef void clear_segment(char *start, i64 used, i64 capacity, bint is_private) noexcept nogil:
    """All of it at once: a mapping for each block could be more than a process may have."""
    cdef Own *source = segments.find(<i64>start)
    if is_private and not source.is_cleared and this_fork.ends[0] >= 0:
        source.is_cleared = map_zeros(<char *>source.segment.address, source.segment.size, PROT_READ | PROT_WRITE)


cdef void restore_block(char *start, i64 used, i64 capacity, bint is_private) noexcept nogil:
    global withheld
    cdef Own *source = segments.find(<i64>start)
    if not is_private:
        if source.is_cleared:
            segments.map_privately(&source.segment, start, capacity)
    elif not (source.is_cleared and copy_block(source, <i64>start - source.segment.address, used)):
        withheld += used
        if not map_zeros(start, capacity, PROT_NONE):
            _exit(1)


cdef i64 next_run(Own *source, i64 *offset, i64 end) noexcept nogil:
    """Move `offset` to the next touched bytes before `end`, and return how many follow there; or -1 on failure."""
    if offset[0] < end and not source.data <= offset[0] < source.hole:
        source.data = lseek(source.segment.descriptor, offset[0], SEEK_DATA)
        if source.data < 0:
            source.hole = 0
            return 0 if errno == ENXIO else -1
        source.hole = lseek(source.segment.descriptor, source.data, SEEK_HOLE)
        offset[0] = source.data
    return min(source.hole, end) - offset[0] if offset[0] < end else 0


cdef bint copy_block(Own *source, i64 first, i64 size) noexcept nogil:
    global copied, next_look
    cdef i64 offset = first, left = 0, length, before = copied
    while (length := next_run(source, &offset, first + size)) > 0:
        offset, left = offset + length, left + length
    offset = first
    while (length := next_run(source, &offset, first + size)) > 0:
        if copied + min(length, <i64>STEP) > next_look or (copied == before and left > STEP):
            if not has_room(left):
                copied = before
                return False
            next_look = copied + STEP
        length = pread(
            source.segment.descriptor, <char *>source.segment.address + offset, min(length, <i64>STEP), offset
        )
        if length <= 0:
            return False
        offset, left, copied = offset + length, left - length, copied + length
    return length == 0


cdef bint has_room(i64 size) noexcept nogil:
    """For so many more bytes, and some to spare: the other ranks may be forking too. Only Python reads the limits."""
    if not this_fork.runs_hooks:
        return copied + size <= margin
    with gil:
        return size + min(copied + size, margin) <= available()


cdef i64 available() noexcept:
    try:
        return min([limit.available for limit in (*limits.of_cgroups(), limits.of_host())])
    except OSError:  # no descriptor to look with
        return margin - copied
