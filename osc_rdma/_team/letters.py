"""Python objects as MPI messages. mpi4py's own would go through `MPI.pickle`, which the program may have replaced."""

from __future__ import annotations

import pickle
from typing import Any, NamedTuple

from mpi4py import MPI


class Letter(NamedTuple):
    sender: int
    content: Any


def send(comm: MPI.Intracomm, content: object, rank: int, tag: int) -> MPI.Request:
    return comm.Isend(pickle.dumps(content), rank, tag)


def receive(comm: MPI.Intracomm, tag: int, rank: int = MPI.ANY_SOURCE) -> Letter | None:
    """None if no letter has come."""
    status = MPI.Status()
    if not (message := comm.Improbe(rank, tag, status)):
        return None
    data = bytearray(status.Get_count(MPI.UNSIGNED_CHAR))
    message.Recv(data)
    return Letter(status.source, pickle.loads(data))
