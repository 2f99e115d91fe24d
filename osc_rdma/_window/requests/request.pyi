from mpi4py import MPI

class Request(MPI.Request):
    __slots__ = ("_pending",)

def wrap_waitall() -> None: ...
