from collections.abc import Callable
from typing import TypeVar

from mpi4py import MPI

_Result = TypeVar("_Result")

class Request(MPI.Request):
    __slots__ = ("_pending",)

def finishing_ours_first(native: Callable[..., _Result]) -> Callable[..., _Result]: ...
