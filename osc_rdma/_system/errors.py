"""MPI exceptions that name their cause."""

from __future__ import annotations

import errno
from typing import Any

from mpi4py import MPI

from osc_rdma._system import limits

_SHORTAGES = {errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ENOSPC, errno.EFBIG, errno.EAGAIN, errno.ENOBUFS}
# An MPI that predates ERR_PROC_ABORTED has a stand-in value for it, which is no valid class.
PEER_LOST = MPI.ERR_PROC_ABORTED if MPI.Get_version() >= (4, 0) else MPI.ERR_OTHER


class Error(MPI.Exception):
    """An `MPI.Exception` of a standard error class, with a message of our own."""

    def __new__(cls, error_class: int, cause: str) -> Error:
        return super().__new__(cls, error_class)

    def __init__(self, error_class: int, cause: str) -> None:
        super().__init__(error_class)
        self.cause = cause
        self.call = ""

    def __str__(self) -> str:
        return f"{self.call}: {self.cause}" if self.call else self.cause

    def __repr__(self) -> str:
        return f"MPI.Exception({self.Get_error_code()}, {str(self)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Error, (self.Get_error_code(), str(self))

    def Get_error_class(self) -> int:
        return self.Get_error_code()

    def Get_error_string(self) -> str:
        return str(self)

    error_class = property(Get_error_class)
    error_string = property(Get_error_string)


class Lost(Error):
    """A rank has died, or can no longer be reached."""

    rank: int


def as_error(error: BaseException) -> Error:
    """What other ranks are told about a failure here."""
    if isinstance(error, Error):
        return error
    if isinstance(error, MPI.Exception):
        return Error(error.Get_error_class(), str(error))
    if is_shortage(error):
        return Error(MPI.ERR_NO_MEM, (str(error) or "out of memory") + limits.cause(getattr(error, "errno", None)))
    bad_argument = isinstance(error, (TypeError, ValueError, BufferError, OverflowError))
    return Error(MPI.ERR_ARG if bad_argument else MPI.ERR_OTHER, f"{type(error).__name__}: {error}")


def is_shortage(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno in _SHORTAGES)


def wrong_type(name: str, expected: type, given: object) -> TypeError:
    return TypeError(f"argument {name!r} must be an MPI.{expected.__name__}, not {type(given).__name__}")


def lost(rank: int, reason: str) -> Error:
    error = Lost(PEER_LOST, f"rank {rank} is lost: {reason}")
    error.rank = rank
    return error
