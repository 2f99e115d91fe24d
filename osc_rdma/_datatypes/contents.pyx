"""Ask the MPI how a datatype was made.

mpi4py's `Get_contents` alone costs as much as a small transfer, so this calls the library that mpi4py has loaded.
A handle is an int or a pointer, depending on the MPI; either is passed in one register.
"""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize

from osc_rdma._system.mpi_library cimport optional, required

from mpi4py import MPI

ctypedef int (*GetEnvelope)(Handle, int *, int *, int *, int *) noexcept
ctypedef int (*GetLargeEnvelope)(Handle, i64 *, i64 *, i64 *, i64 *, int *) noexcept
ctypedef int (*GetContents)(Handle, int, int, int, int *, i64 *, void *) noexcept
ctypedef int (*GetLargeContents)(Handle, i64, i64, i64, i64, int *, i64 *, i64 *, void *) noexcept
ctypedef int (*GetExtent)(Handle, i64 *, i64 *) noexcept
ctypedef int (*GetSize)(Handle, i64 *) noexcept
ctypedef int (*GetPackedSize)(int, Handle, Handle, int *) noexcept
ctypedef int (*Free)(void *) noexcept


cdef struct Envelope:
    i64 integers, addresses, counts, datatypes
    int combiner


# Where they exist, only the calls of MPI 4 can decode what its constructors made.
cdef GetLargeEnvelope get_large_envelope = <GetLargeEnvelope>optional("MPI_Type_get_envelope_c")
cdef GetLargeContents get_large_contents = <GetLargeContents>optional("MPI_Type_get_contents_c")
cdef GetEnvelope get_envelope = <GetEnvelope>required(b"MPI_Type_get_envelope")
cdef GetContents get_contents = <GetContents>required(b"MPI_Type_get_contents")
cdef GetExtent get_extent = <GetExtent>required(b"MPI_Type_get_extent")
cdef GetSize get_size = <GetSize>required(b"MPI_Type_size_c" if get_large_envelope else b"MPI_Type_size_x")
cdef GetPackedSize get_packed_size = <GetPackedSize>required(b"MPI_Pack_size")
cdef Free free_datatype = <Free>required(b"MPI_Type_free")

cdef type Comm = MPI.Comm
cdef bint handles_are_ints = MPI._sizeof(MPI.Datatype) == sizeof(int)
cdef i64 handle_offset = MPI._addressof(MPI.BYTE) - id(MPI.BYTE)  # in each of mpi4py's objects
cdef int NAMED = MPI.COMBINER_NAMED, VALUE_INDEX = MPI.COMBINER_VALUE_INDEX
cdef int F90_INTEGER = MPI.COMBINER_F90_INTEGER, F90_REAL = MPI.COMBINER_F90_REAL
cdef int F90_COMPLEX = MPI.COMBINER_F90_COMPLEX


cdef inline int check(int code) except -1:
    if code:
        raise MPI.Exception(code)
    return 0


cdef inline Handle handle_at(const char *handles, i64 index) noexcept:
    if handles_are_ints:
        return <Handle>(<const int *>handles)[index]
    return (<const Handle *>handles)[index]


cdef Handle handle_of(object thing) noexcept:
    """It must be an `MPI.Datatype` or an `MPI.Comm`."""
    return handle_at(<char *><void *>thing + handle_offset, 0)


cdef bint is_committed(Handle handle, object comm) except -1:
    cdef int size
    if not isinstance(comm, Comm):
        raise TypeError("a communicator is needed to check a datatype")
    return get_packed_size(0, handle, handle_of(comm), &size) == 0


cdef int read_envelope(Handle handle, Envelope *found) noexcept:
    cdef int integers = 0, addresses = 0, datatypes = 0, code
    if get_large_envelope:
        return get_large_envelope(
            handle, &found.integers, &found.addresses, &found.counts, &found.datatypes, &found.combiner)
    code = get_envelope(handle, &integers, &addresses, &datatypes, &found.combiner)
    found.integers, found.addresses, found.counts, found.datatypes = integers, addresses, 0, datatypes
    return code


cdef inline bint is_predefined(int combiner) noexcept:
    return combiner in (NAMED, VALUE_INDEX, F90_INTEGER, F90_REAL, F90_COMPLEX)


cdef void release(Handle handle) noexcept:
    """Give back the handle of a part that is not predefined."""
    cdef int narrow = <int>handle
    free_datatype(<void *>&narrow if handles_are_ints else <void *>&handle)


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class Contents:
    """One constructor's arguments. A predefined or empty datatype has none."""

    def __dealloc__(self):
        cdef Envelope envelope
        cdef Handle part
        while self.parts_taken < self.part_count:
            part = self.take_part()
            if read_envelope(part, &envelope) == 0 and not is_predefined(envelope.combiner):
                release(part)

    cdef Handle take_part(self) noexcept:
        """The caller must `release` it, unless it is predefined."""
        self.parts_taken += 1
        return handle_at(self.parts, self.parts_taken - 1)


cdef Contents contents_of(Handle handle):
    cdef Contents contents = Contents.__new__(Contents)
    cdef Envelope envelope
    cdef i64 lower_bound
    check(read_envelope(handle, &envelope))
    check(get_size(handle, &contents.size))
    check(get_extent(handle, &lower_bound, &contents.extent))
    contents.handle, contents.combiner, contents.items = handle, envelope.combiner, []
    contents.is_predefined = is_predefined(envelope.combiner)
    if contents.size and not contents.is_predefined:
        read_arguments(contents, &envelope)
    return contents


cdef int read_arguments(Contents contents, const Envelope *envelope) except -1:
    cdef i64 count = envelope.integers + envelope.addresses + envelope.counts, index
    cdef i64 words = count + envelope.datatypes + (envelope.integers + 1) // 2
    contents.room = PyBytes_FromStringAndSize(NULL, words * sizeof(i64))
    contents.numbers = <i64 *><char *>contents.room
    cdef i64 *addresses = contents.numbers + envelope.integers
    cdef int *integers = <int *>(contents.numbers + count + envelope.datatypes)
    contents.parts = <char *>(contents.numbers + count)
    if get_large_contents:
        check(get_large_contents(contents.handle, envelope.integers, envelope.addresses, envelope.counts,
                                 envelope.datatypes, integers, addresses, addresses + envelope.addresses,
                                 contents.parts))
    else:
        check(get_contents(contents.handle, envelope.integers, envelope.addresses, envelope.datatypes,
                           integers, addresses, contents.parts))
    for index in range(envelope.integers):
        contents.numbers[index] = integers[index]
    contents.count, contents.is_large, contents.part_count = count, envelope.counts > 0, envelope.datatypes
    return 0
