"""What Linux says about a process: its state, its descendants and the resources that it holds."""

import contextlib
import gc
import os
import time
from pathlib import Path
from typing import NamedTuple

MIB = 1 << 20


def _stat(pid):
    """The fields after the command's name, which may itself contain spaces."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


def wait_until_stopped(pid):
    while _stat(pid)[0] != b"T":
        time.sleep(0.001)


def descendants(pid):
    """Launchers move ranks to sessions of their own, so only ancestry finds them all."""
    children = {}
    for entry in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError):
            children.setdefault(int(_stat(entry)[1]), []).append(int(entry))
    family = [pid]
    for member in family:
        family.extend(children.get(member, ()))
    return family[1:]


def thread_names():
    """Of this process, by id."""
    names = {}
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
            names[int(thread)] = Path("/proc/self/task", thread, "comm").read_text().strip()
    return names


def status_bytes(field):
    """A memory figure of this process, such as VmRSS, VmHWM or VmSize."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[field].split()[0]) * 1024


def shared_on_host(collect=True):
    """Collective: the bytes of shared memory on rank 0's host."""
    from mpi4py import MPI

    if collect:
        gc.collect()
    MPI.COMM_WORLD.Barrier()
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return MPI.COMM_WORLD.bcast(int(fields["Shmem"].split()[0]) * 1024)


def files_in_use():
    """The paths of everything that this process has open or mapped."""
    lines = (line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines())
    paths = {fields[5] for fields in lines if len(fields) == 6}
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            paths.add(os.readlink(descriptor))
    return paths


def is_shared(address):
    """Whether this address lies in a mapping of one of the package's files."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        low, high = (int(each, 16) for each in line.split()[0].split("-"))
        if low <= address < high:
            return "memfd:osc_rdma" in line
    return False


class Usage(NamedTuple):
    descriptors: int
    mappings: int
    resident: int

    @classmethod
    def now(cls):
        gc.collect()
        mappings = Path("/proc/self/maps").read_text().count("\n")
        return cls(len(os.listdir("/proc/self/fd")), mappings, status_bytes("VmRSS"))

    def growth(self):
        return Usage(*(now - before for now, before in zip(Usage.now(), self, strict=True)))
