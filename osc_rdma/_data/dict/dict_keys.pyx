"""Keys as records. Keys that Python finds equal get the same bytes, on every rank: 1, 1.0, True and np.int8(1) do.

The hash is seeded at random for each dict, so no choice of keys makes them collide more than chance would.
"""

import marshal
import numbers
from fractions import Fraction

cimport cython
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.stdint cimport INT64_MAX
from libc.string cimport memcpy

from osc_rdma._memory.table_format cimport KEY_KINDS, KEY_SHIFT, after, extend, whole_words

import numpy as np
from mpi4py import MPI

from osc_rdma._system.errors import Error

cdef object dumps = marshal.dumps, loads = marshal.loads, INTEGERS = (int, np.integer, np.bool_)
cdef object WITHOUT_REFERENCES = 2  # marshal's last version in which an object's bytes follow from its value alone
cdef i64 LARGEST_KEY = (<i64>1 << (32 - KEY_SHIFT)) - 1, LARGEST_VALUE = (<i64>1 << 32) - 1


@cython.final
cdef class Keys:
    """A key that `is_stored` must be a value of `dtype`, unless that is None."""

    def __init__(self, seeds, dtype=None):
        self.seeds, self.dtype, self.kind = [seed % 2**64 | 1 for seed in seeds], dtype, -1
        if dtype is not None and dtype.kind in "iu":
            self.kind, self.low, self.high = INTEGER, np.iinfo(dtype).min, min(np.iinfo(dtype).max, INT64_MAX)
        elif dtype is not None and dtype.kind in "SU":
            self.kind = BYTES if dtype.kind == "S" else TEXT
            self.high = dtype.itemsize // dtype.alignment or INT64_MAX

    cdef Record *append(self, Bytes *to, key, i64 value_size, bint is_stored) except NULL:
        """Its value is left to the caller."""
        cdef const char *data = NULL
        cdef Py_ssize_t size = 0
        cdef int kind = TEXT, overflow
        cdef i64 number
        if type(key) is not str and type(key) is not int and type(key) is not bytes:
            key = plain(key)
        if type(key) is str:
            try:
                data = PyUnicode_AsUTF8AndSize(key, &size)
            except UnicodeEncodeError:  # a file's name may have lone surrogates
                pass
        elif type(key) is bytes:
            data, size, kind = <bytes>key, len(<bytes>key), BYTES
        elif type(key) is int:
            number = PyLong_AsLongLongAndOverflow(key, &overflow)
            if not overflow or (overflow > 0 and not key >> 64):
                if is_stored and self.dtype is not None:
                    if self.kind != INTEGER or overflow or not self.low <= number <= self.high:
                        require_fit(key, self.dtype)
                return self.append_integer(to, <i64><uint64_t>key if overflow else number, overflow, value_size)
        if data == NULL:
            marshalled = dumps(key, WITHOUT_REFERENCES)
            data, size, kind = <bytes>marshalled, len(<bytes>marshalled), MARSHALLED
        if is_stored and self.dtype is not None and (kind != self.kind or size > self.high):
            require_fit(key, self.dtype)
        return append_bytes(self, to, data, size, kind, value_size)

    cdef Record *append_integer(self, Bytes *to, i64 key, bint is_unsigned, i64 value_size) except NULL:
        """Whether it fits the dtype is left to the caller too."""
        return append_bytes(self, to, <char *>&key, 8, UNSIGNED if is_unsigned and key < 0 else INTEGER, value_size)


cdef inline Record *append_bytes(Keys self, Bytes *to, const char *data, i64 size, int kind,
                                 i64 value_size) except NULL:
    if size > LARGEST_KEY or value_size > LARGEST_VALUE:
        raise Error(MPI.ERR_COUNT, f"a key of {size} bytes and a value of {value_size} are too large: a key may have "
                                   f"{LARGEST_KEY}, and a value {LARGEST_VALUE}")
    cdef Record *record = <Record *>extend(to, sizeof(Record) + whole_words(size) + whole_words(value_size))
    if record == NULL:
        raise Error(MPI.ERR_NO_MEM, f"no memory for an entry of {size + value_size} bytes")
    record.key, record.value_size = size << KEY_SHIFT | kind, value_size
    cdef uint64_t *words = <uint64_t *>(record + 1)
    cdef uint64_t word, mixed = self.seeds[0] + record.key * self.seeds[2]
    cdef i64 at
    for at in range(whole_words(size) >> 3):
        words[at] = word = first_word(data + 8 * at, size - 8 * at)
        mixed = fold(mixed ^ word, self.seeds[1])
    record.hash = fold(mixed, self.seeds[2])
    if value_size:
        (<i64 *>after(record) - 1)[0] = 0
    return record


cdef inline uint64_t first_word(const char *data, i64 size) noexcept:
    """Up to 8 of these bytes, of which there is one at least, padded with zeros. Loads overlap, to spare branches."""
    cdef uint64_t word = 0
    cdef unsigned int low, high
    cdef const unsigned char *byte = <const unsigned char *>data
    if size >= 8:
        memcpy(&word, data, 8)
        return word
    if size < 4:
        return byte[0] | byte[size >> 1] << 8 * (size >> 1) | byte[size - 1] << 8 * (size - 1)
    memcpy(&low, data, 4)
    memcpy(&high, data + size - 4, 4)
    return low | <uint64_t>high << 8 * (size - 4)


cdef object plain(key):
    """The equal key of the plainest types. A fraction that is no float becomes a list, which marshal can take."""
    if type(key) is float and key == key:
        return int(key) if key.is_integer() else key
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, tuple):
        return tuple([part if type(part) is int or type(part) is str else plain(part) for part in key])
    if isinstance(key, bytes):
        return bytes(key)
    if not isinstance(key, (float, numbers.Number, np.bool_)) or isinstance(key, np.timedelta64):
        raise TypeError(f"a key must be a number, a string, bytes or a tuple of those, not {type(key).__name__}")
    if isinstance(key, INTEGERS):
        return int(key)
    if key != key:
        raise ValueError("NaN cannot be a key, since it equals nothing")
    if key.imag:
        return complex(key) + 0  # which makes a real part of -0.0 positive
    try:
        top, bottom = map(int, key.real.as_integer_ratio())
    except OverflowError:  # an infinity
        return float(key.real)
    if bottom == 1:
        return top
    is_float = abs(top) >> 53 == 0 and (top / bottom).as_integer_ratio() == (top, bottom)
    return top / bottom if is_float else [top, bottom]


cdef object restored(key):
    if type(key) is tuple:
        return tuple([restored(part) for part in key])
    return Fraction(*key) if type(key) is list else key


cdef int require_fit(key, dtype) except -1:
    if dtype.char == "d" and (type(key) is float or (type(key) is int and abs(key) >> 53 == 0)):
        return 0
    if dtype.kind == "u" and dtype.itemsize == 8 and type(key) is int and key >> 64 == 0:
        return 0
    if not isinstance(key, {"S": bytes, "U": str, "f": (int, float)}.get(dtype.kind, int)):
        raise TypeError(f"the key {restored(key)!r} is not of the dict's key_dtype, {dtype}")
    with np.errstate(over="ignore"):
        if np.array(key, dtype).item() != key:  # or NumPy raises OverflowError
            raise ValueError(f"the dict's key_dtype, {dtype}, cannot hold the key {key!r}")
    return 0


cdef object key_of(const Record *record):
    cdef const char *data = <const char *>(record + 1)
    cdef i64 size = record.key >> KEY_SHIFT
    cdef int kind = record.key & KEY_KINDS
    if kind == INTEGER:
        return (<const i64 *>data)[0]
    if kind == UNSIGNED:
        return (<const uint64_t *>data)[0]
    if kind == TEXT:
        return data[:size].decode()
    return data[:size] if kind == BYTES else restored(loads(data[:size]))
