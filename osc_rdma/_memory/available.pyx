"""How much memory this process could still take, for callers without the GIL. `limits.terms` says where to look."""

from cpython.ref cimport Py_INCREF
from libc.stdint cimport INT64_MAX
from libc.stdlib cimport strtoll
from libc.string cimport strlen, strstr
from posix.fcntl cimport O_CLOEXEC, O_RDONLY, open
from posix.unistd cimport close, read

from osc_rdma._system.atomics cimport acquire, release

from osc_rdma._system import limits

cdef enum:
    MOST_TERMS = 64


cdef struct Term:
    const char *path
    const char *label
    i64 factor  # 0 ends a sum


cdef Term[MOST_TERMS] terms
cdef list listed = []  # holds their strings
cdef i64 count = 0


cdef int find_limits() except -1:
    """Before `available` is first needed."""
    cdef int index
    if listed:
        return 0
    found = [term for each in limits.terms() for term in (*each, (b"", b"", 0))][:MOST_TERMS]
    if not listed:  # or another thread was quicker
        listed.extend(found)
        Py_INCREF(listed)  # peers may make a table grow after the interpreter has freed its objects
        for index, (path, label, factor) in enumerate(found):
            terms[index] = Term(<bytes>path, <bytes>label, factor)
        release(&count, len(found))  # pairs with the acquire in `available`
    return 0


cdef i64 available() noexcept nogil:
    """A limit whose files can't be read is left out."""
    cdef char[8192] text
    cdef const char *found
    cdef i64 least = INT64_MAX, total = 0, size
    cdef bint is_known = True
    cdef int index, fd
    for index in range(acquire(&count)):
        if not terms[index].factor:
            least, total, is_known = min(least, total) if is_known else least, 0, True
            continue
        size = 0
        if (fd := open(terms[index].path, O_RDONLY | O_CLOEXEC)) >= 0:
            size = max(read(fd, text, sizeof(text) - 1), 0)
            close(fd)
        text[size] = 0
        is_known &= size > 0
        if found := strstr(text, terms[index].label):
            total += terms[index].factor * strtoll(found + strlen(terms[index].label), NULL, 10)
    return least
