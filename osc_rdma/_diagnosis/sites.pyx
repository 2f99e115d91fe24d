"""A site is the line of the program that a call comes from: the innermost that is not this package's or NumPy's."""

import _collections_abc
import contextlib
import os
import sys
import threading
import zlib

import numpy as np

cimport cython
from cpython.ref cimport Py_INCREF, Py_XDECREF, PyObject

cdef extern from *:
    """
    #include <frameobject.h>
    #if PY_VERSION_HEX < 0x030b0000
    #define PyFrame_GetLasti(frame) ((frame)->f_lasti)
    #endif
    #define osc_instruction_of(frame) PyFrame_GetLasti((PyFrameObject *)(frame))
    #define osc_code_of(frame) ((PyObject *)PyFrame_GetCode((PyFrameObject *)(frame)))
    #define osc_current_frame() ((PyObject *)PyEval_GetFrame())
    """
    int instruction_of "osc_instruction_of"(object frame)
    object code_of "osc_code_of"(object frame)
    PyObject *current_frame "osc_current_frame"()

cdef enum:
    RECENT = 1024


cdef struct Recent:
    # Finding a frame's line takes longer than an operation does.
    PyObject *code  # owned, so that no other gets its address
    int instruction
    PyObject *site


cdef Recent[RECENT] recent
cdef dict sites = {}
cdef dict files = {}  # by the high half of a key
cdef set polling_codes = set()
cdef str PACKAGE = os.path.dirname(__file__)  # the shared library of all compiled modules lies at its top
cdef str NUMPY = os.path.dirname(np.__file__)
cdef tuple MIXINS = ("<frozen _collections_abc>", _collections_abc.__file__)  # such as a dict's `get`
cdef tuple OUR_FILES = (PACKAGE + os.sep, NUMPY + os.sep, contextlib.__file__, threading.__file__, *MIXINS)


@cython.final
cdef class Site:
    def __init__(self, str file, int line):
        self.key = number_of(file) << 32 | line
        files[self.key >> 32] = file


cdef i64 number_of(str file) except -1:
    return zlib.crc32(os.fsencode(file)) >> 1


cdef Site UNKNOWN = Site("a thread with no line of the program", 0), OURS = Site("", 1), POLLING = Site("", 2)


def polling(function):
    """Mark a function of ours whose reads are meant to meet other ranks' writes."""
    polling_codes.add(function.__code__)
    return function


cdef Site site_of(frame):
    code = code_of(frame)
    cdef int instruction = instruction_of(frame)
    cdef Recent *entry = &recent[((<size_t><PyObject *>code >> 4) + instruction) % RECENT]
    if entry.code == <PyObject *>code and entry.instruction == instruction:
        return <Site>entry.site
    cdef Site site = POLLING if code in polling_codes else OURS
    if not code.co_filename.startswith(OUR_FILES):
        place = code.co_filename, frame.f_lineno or 0
        site = sites.get(place) or sites.setdefault(place, Site(*place))
    cdef PyObject *replaced = entry.code
    Py_INCREF(code)
    entry[0] = Recent(<PyObject *>code, instruction, <PyObject *>site)
    Py_XDECREF(replaced)
    return site


cdef Site find_site(bint *polls):
    """`polls` is set if the call comes through a function that is marked `polling`."""
    cdef Site site
    frame = <object>current_frame() if current_frame() else None
    while frame is not None:
        site = site_of(frame)
        if site is not OURS and site is not POLLING:
            return site
        polls[0] |= site is POLLING
        frame = frame.f_back
    return UNKNOWN


cpdef Site current_site():
    cdef bint polls = False
    return find_site(&polls)


def place_of(i64 key):
    """The file and the line of a site of any rank's. The file is None if this process has not loaded it."""
    if key >> 32 not in files:
        for module in list(sys.modules.values()):
            file = getattr(module, "__dict__", {}).get("__file__")
            if isinstance(file, str):
                files[number_of(file)] = file
    return files.get(key >> 32), key & 0xffffffff
