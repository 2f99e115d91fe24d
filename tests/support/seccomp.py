"""Make system calls of this process fail, as a container's policy or an older kernel would."""

import ctypes
import platform
import struct
import sys

from support.reporting import report

_NAMES = (
    "madvise",
    "prctl",
    "setsockopt",
    "getsockopt",
    "memfd_create",
    "process_vm_readv",
    "process_vm_writev",
    "rseq",
)
_NUMBERS = {"x86_64": (28, 157, 54, 55, 319, 310, 311, 334), "aarch64": (233, 167, 208, 209, 279, 270, 271, 293)}
CALLS = dict(zip(_NAMES, _NUMBERS[platform.machine()], strict=True))

NUMBER, FIRST, SECOND, THIRD = 0, 16, 24, 32  # where a filter finds the call, and the low words of its arguments
EQUALS, EXCEEDS = 0x15, 0x25
_LOAD, _RETURN = 0x20, 0x06
_FAIL, _ALLOW = 0x0005_0000, 0x7FFF_0000
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _MODE_FILTER = 22, 38, 2


def call(name):
    return NUMBER, EQUALS, CALLS[name]


def refuse(*rules):
    """For this thread and those that it starts, for good.

    A rule is an error number, then the conditions under which a call fails with it: a word, a comparison and a value.
    """
    instructions = []
    for error, *conditions in rules:
        for index, (word, comparison, value) in enumerate(conditions, start=1):
            to_next_rule = 2 * (len(conditions) - index) + 1
            instructions += [(_LOAD, 0, 0, word), (comparison, 0, to_next_rule, value)]
        instructions.append((_RETURN, 0, 0, _FAIL | error))
    instructions.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in instructions))
    program = ctypes.create_string_buffer(struct.pack("HP", len(instructions), ctypes.addressof(code)))
    prctl = ctypes.CDLL(None).prctl
    prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]
    if prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) or prctl(_PR_SET_SECCOMP, _MODE_FILTER, ctypes.addressof(program), 0, 0):
        report("unavailable:", "seccomp filters are not allowed here")
        sys.exit()
