"""How much memory this process could still take, for callers without the GIL. `limits.terms` says where to look."""

from cpython.bytes cimport PyBytes_AsString
from libc.stdint cimport INT64_MAX
from libc.stdlib cimport strtoll
from libc.string cimport strlen, strstr
from posix.fcntl cimport O_CLOEXEC, O_RDONLY, open
from posix.unistd cimport close, read

from osc_rdma._system import limits

cdef enum:
    MOST_TERMS = 64


cdef struct Term:
    const char *path
    const char *label
    i64 factor  # 0 ends a sum


cdef list listed = [term for each in limits.terms() for term in (*each, (b"", b"", 0))][:MOST_TERMS]
cdef int count = len(listed)
cdef Term[MOST_TERMS] terms
cdef int number
for number in range(count):
    terms[number] = Term(PyBytes_AsString(listed[number][0]), PyBytes_AsString(listed[number][1]), listed[number][2])


cdef i64 available() noexcept nogil:
    """A limit whose files can't be read is left out."""
    cdef char[8192] text
    cdef const char *found
    cdef i64 least = INT64_MAX, total = 0, size
    cdef bint is_known = True
    cdef int index, fd
    for index in range(count):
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
