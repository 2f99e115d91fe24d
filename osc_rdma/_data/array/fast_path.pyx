"""The commonest accesses of a `GlobalArray`, without bytecode: an element of mapped memory, or one selection.

Whatever else there is goes on to the Python subclass with nothing done.
"""

cimport cython
cimport numpy as cnp
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.tuple cimport PyTuple_GET_ITEM, PyTuple_GET_SIZE
from libc.stdint cimport INT64_MAX, INT64_MIN

from osc_rdma._core.domain cimport Domain, peer_of
from osc_rdma._core.protocols.mapped cimport access_mapped
from osc_rdma._core.target cimport Peer, mapped_address
from osc_rdma._data.access cimport Access
from osc_rdma._data.array.distribution cimport Distribution, Location, descend
from osc_rdma._data.array.selection cimport Selection, read_integer, select
from osc_rdma._data.array.selection_transfers cimport start
from osc_rdma._data.array.write_buffer cimport WriteBuffer, is_settled, may_bypass
from osc_rdma._data.ranks cimport RankOwners, require_usable
from osc_rdma._datatypes.layout cimport OP_NO_OP, Operator
from osc_rdma._datatypes.reduction cimport Operands
from osc_rdma._system.atomics cimport fence, i64
from osc_rdma._system.package_lock cimport package_lock
from osc_rdma._transports.transfer cimport ACCUMULATE, GET, PUT, Kind

import numpy as np

from osc_rdma._data.array import operators, slabs
from osc_rdma._data.libraries import library_of

cdef extern from "numpy/arrayobject.h":
    object PyArray_Scalar(void *data, cnp.dtype dtype, void *base)
    int PyArray_SETITEM(cnp.ndarray array, char *place, value) except -1
    void PyArray_ScalarAsCtype(scalar, void *place)

cnp.import_array()

cdef object ADD = np.add, SUBTRACT = np.subtract, INT64 = np.int64
cdef i64 SLAB_BYTES = slabs.SLAB_BYTES

ctypedef long double complex Element  # room for any number


cdef class FastPath:
    cdef readonly Distribution _distribution
    cdef readonly RankOwners _owners
    cdef readonly WriteBuffer _buffer
    cdef Domain domain
    cdef bint is_foreign      # its results are another library's
    cdef cnp.ndarray cell     # an array of the dtype, for NumPy's conversions
    cdef object scalar_type   # None unless the elements are plain numbers
    cdef bint takes_floats
    cdef i64 least, most      # of the ints that are stored as they are
    cdef i64 own_low, own_high
    cdef object last_op
    cdef tuple last_operator  # of `last_op`, and of a swap; None until they have been needed
    cdef tuple swap_operator
    cdef bint misses_nans     # `last_op` does

    def _connect(self, Distribution distribution not None, RankOwners owners not None, bint is_foreign=False):
        dtype, view = distribution.dtype, owners.domain.memory.view
        self._distribution, self._owners, self.domain = distribution, owners, owners.domain
        self._buffer, self.is_foreign = WriteBuffer(distribution, owners), is_foreign
        self.cell, self.takes_floats = np.empty(1, dtype), dtype.kind in "fc"
        self.scalar_type = dtype.type if cnp.PyArray_ISNUMBER(self.cell) and dtype.isnative else None
        least, most = operators.integer_range(dtype) if dtype.kind in "biu" else (INT64_MIN, INT64_MAX)
        self.least, self.most = least, min(most, INT64_MAX)
        self.own_low, self.own_high = view.address, view.address + view.size

    def __getitem__(self, index):
        with cython.critical_section(package_lock):
            return get(self, index)

    def __setitem__(self, index, values):
        with cython.critical_section(package_lock):
            put(self, index, values)

    @cython.binding(True)
    def accumulate(self, index, values, op=ADD):
        """Do `op.at(self, index, values)`, each element atomically."""
        with cython.critical_section(package_lock):
            combine(self, index, values, op, False)

    @cython.binding(True)
    def fetch_op(self, index, values, op=ADD):
        """Like `accumulate`, and return what each element held just before its own update."""
        with cython.critical_section(package_lock):
            return combine(self, index, values, op, True)

    @cython.binding(True)
    def compare_swap(self, index, expected, values):
        """Atomically replace each element that has the bits of `expected`. Return what each held before."""
        with cython.critical_section(package_lock):
            return swap(self, index, expected, values)


cdef inline object get(FastPath self, index):
    cdef Element element
    if self.is_foreign:
        return self.take(index)
    if in_place(self, index, GET, None, Operands(NULL, NULL, <char *>&element), True):
        return PyArray_Scalar(&element, self.cell.descr, NULL)
    cdef Selection selection = select(self._distribution, index)
    if selection is None:
        return self.take(index)
    return run(self, selection, None, selection.new_result(), None, None)


cdef inline object put(FastPath self, index, values):
    cdef Element element
    if self.is_foreign:
        return self._put(index, values)
    if read_scalar(self, values, &element):
        if in_place(self, index, PUT, None, Operands(<char *>&element, NULL, NULL), False):
            return
    cdef Selection selection = select(self._distribution, index)
    cdef cnp.ndarray source = packed(self, selection, values, False, None)
    if source is None:
        self._put(index, values)
    else:
        run(self, selection, source, None, None, None)


cdef inline object swap(FastPath self, index, expected, values):
    cdef Element source, compare, result
    cdef Operands operands
    if self.is_foreign:
        return self._swap(index, expected, values)
    if self.swap_operator is None:
        self.swap_operator = operators.swap_of(self._distribution.dtype)
    if read_scalar(self, values, &source) and read_scalar(self, expected, &compare):
        operands = Operands(<char *>&source, <char *>&compare, <char *>&result)
        if in_place(self, index, ACCUMULATE, self.swap_operator, operands, True):
            return PyArray_Scalar(&result, self.cell.descr, NULL)
    cdef Selection selection = select(self._distribution, index)
    cdef cnp.ndarray sources = packed(self, selection, values, True, None)
    cdef cnp.ndarray compares = packed(self, selection, expected, True, None)
    if sources is None or compares is None:
        return self._swap(index, expected, values)
    return run(self, selection, sources, selection.new_result(), self.swap_operator, compares)


cdef object combine(FastPath self, index, values, op, bint fetches):
    cdef Element source, result
    if self.is_foreign:
        return self._combine(index, values, op, fetches)
    if op is not self.last_op or self.last_operator is None:
        dtype = self._distribution.dtype
        found = operators.operator_of(operators.as_addition(op, dtype), dtype)
        misses_nans = operators.misses_nans(op, dtype)
        self.last_op, self.last_operator, self.misses_nans = op, found, misses_nans
    cdef tuple numbers = self.last_operator
    if <int>numbers[0] == OP_NO_OP or (self.misses_nans and may_have_nan(self, values)):
        return self._combine(index, values, op, fetches)
    if read_scalar(self, values, &source) and (op is not SUBTRACT or read_negated(self, values, &source)):
        if in_place(self, index, ACCUMULATE, numbers, Operands(<char *>&source, NULL, <char *>&result), fetches):
            return PyArray_Scalar(&result, self.cell.descr, NULL) if fetches else None
    cdef Selection selection = select(self._distribution, index)
    cdef cnp.ndarray sources = packed(self, selection, values, True, ADD if op is SUBTRACT else op)
    if sources is None:
        return self._combine(index, values, op, fetches)
    if op is SUBTRACT:
        sources = np.negative(sources, out=selection.new_result())
    return run(self, selection, sources, selection.new_result() if fetches else None, numbers, None)


cdef inline bint read_negated(FastPath self, value, Element *element) except -1:
    """Only Python's numbers, which neither wrap nor warn. The int 0 has no sign to give a float."""
    return type(value) in (int, float) and value != 0 and read_scalar(self, -value, element)


cdef inline bint may_have_nan(FastPath self, values) except -1:
    return type(values) not in (int, float, self.scalar_type) or values != values


cdef object run(FastPath self, Selection selection, cnp.ndarray source, cnp.ndarray result, tuple operator,
                cnp.ndarray compare):
    if result is None and self._buffer.defer(selection, source, operator):
        return None
    self._buffer.settle()
    cdef Access access = self._owners.begin()
    start(access, selection, source, result, operator, compare)
    access.wait()
    return result if result is None or cnp.PyArray_NDIM(result) else result[()]


cdef inline bint in_place(FastPath self, index, Kind kind, tuple operator, Operands operands,
                          bint reads) except -1:
    """Access the one number that an index names, if that is mapped."""
    cdef Distribution distribution = self._distribution
    cdef bint is_tuple = type(index) is tuple
    cdef Location place = Location(0, 0)
    cdef i64 number
    cdef int at
    if self.scalar_type is None or (PyTuple_GET_SIZE(index) if is_tuple else 1) != distribution.ndim:
        return False
    if self._buffer.batches and not reads:
        if not may_bypass(self._buffer):
            return False
    elif not is_settled(self._buffer):
        self._buffer.settle()
    for at in range(distribution.ndim):
        entry = <object>PyTuple_GET_ITEM(index, at) if is_tuple else index
        number = read_integer(entry, &distribution.axes[at].parts)
        if number < 0:
            return False
        descend(&place, &distribution.axes[at], number)
    cdef i64 size = min(distribution.itemsize, <i64>sizeof(Element))  # the bound spares the code for long copies
    cdef i64 offset = place.element * size
    cdef Operator numbers = Operator(<int>operator[0], <int>operator[1], 0) if kind == ACCUMULATE else Operator(0, 0, 0)
    require_usable(self.domain)
    cdef Peer peer = peer_of(self.domain, place.owner)
    cdef char *address = mapped_address(&peer.target, offset, size)
    if not (address and access_mapped(&peer.target, kind, numbers, address, offset, size, operands)):
        return False
    fence()
    return True


cdef inline bint fits(FastPath self, integer) except -1:
    cdef int overflows
    return self.least <= PyLong_AsLongLongAndOverflow(integer, &overflows) <= self.most and not overflows


cdef bint read_scalar(FastPath self, value, Element *element) except -1:
    """Only an integer that fits, a float for an array of such, or a scalar of the array's own type."""
    if self.scalar_type is None:
        return False
    if (type(value) is int and fits(self, value)) or (type(value) is float and self.takes_floats):
        PyArray_SETITEM(self.cell, <char *>element, value)
    elif type(value) is self.scalar_type:
        PyArray_ScalarAsCtype(value, element)
    elif type(value) is INT64 and not self.takes_floats:
        return read_scalar(self, int(value), element)
    else:
        return False
    return True


cdef cnp.ndarray packed(FastPath self, Selection selection, values, bint is_operand, op):
    """The values as the selection's packed array; None if that would take more than a slab, or another library."""
    cdef Element element
    cdef cnp.ndarray array
    if selection is None:
        return None
    for array in selection.picks or ():
        if is_own(self, array):
            return None
    if type(values) is cnp.ndarray:
        array = values
        if selection.has_shape_of(array) and cnp.PyArray_IS_C_CONTIGUOUS(array) and not is_own(self, array):
            if cnp.PyArray_EquivTypes(array.descr, self.cell.descr):
                return array
    elif not (cnp.PyArray_IsAnyScalar(values) or type(values) is list or library_of(values) is None):
        return None
    if selection.nbytes > SLAB_BYTES:
        return None
    if is_operand and not read_scalar(self, values, &element):
        operators.check_operands(values, self._distribution.dtype, op)
    array = selection.new_result()
    array[...] = values
    return array


cdef inline bint is_own(FastPath self, cnp.ndarray array) noexcept:
    """Whether a packed array is a view of this rank's memory."""
    return self.own_low <= <i64>cnp.PyArray_DATA(array) < self.own_high
