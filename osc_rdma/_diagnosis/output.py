"""How reports are written. What comes from the program, such as names of files, stays plain text on one line."""

from __future__ import annotations

import contextlib
import linecache
import os

from mpi4py import MPI

from osc_rdma._core.domain import Domain
from osc_rdma._diagnosis.sites import place_of

_LONGEST_SOURCE = 100


def plain(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def place(site_key: int) -> str:
    """As `app.py:12`."""
    file, line = place_of(site_key)
    if file is None:
        return f"line {line} of a file that this rank has not loaded"
    with contextlib.suppress(OSError):  # the working directory may have gone
        file = file.removeprefix(os.getcwd() + os.sep)
    return plain(f"{file}:{line}" if line else file)


def source(site_key: int) -> str:
    """As `app.py:12: win.Lock(1)`."""
    file, line = place_of(site_key)
    text = linecache.getline(file or "", line).strip()[:_LONGEST_SOURCE]
    return f"{place(site_key)}: {plain(text)}" if text else place(site_key)


def job_ranks(comm: MPI.Comm, ranks: list[int] | None = None) -> list[int] | None:
    """Some or all of its ranks, as `COMM_WORLD` names them; None unless that has them."""
    if not MPI.Is_initialized():
        return None
    own, world = comm.Get_group(), MPI.COMM_WORLD.Get_group()
    found = own.Translate_ranks(ranks, world)
    own.Free()
    world.Free()
    return None if MPI.UNDEFINED in found else found


def job_rank(domain: Domain, rank: int) -> int:
    """Reports name ranks as `COMM_WORLD` does, if it has them."""
    return (job_ranks(domain.team.comm, [rank]) or [rank])[0]


def say(heading: str, *lines: str) -> None:
    write("".join([f"osc_rdma: {heading}\n", *(f"  {line}\n" for line in lines)]))


def write(text: str) -> None:
    """In one write, so that the ranks' reports don't mix."""
    data = text.encode(errors="backslashreplace")
    with contextlib.suppress(OSError):
        while data:
            data = data[os.write(2, data) :]
