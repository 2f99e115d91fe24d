"""Which ranks of a communicator share a host. A rank costs 4 bytes here, and only neighbours have an address."""

from __future__ import annotations

import socket
from pathlib import Path

import numpy as np
from mpi4py import MPI

from osc_rdma._team import address
from osc_rdma._team.address import Address
from osc_rdma._team.agreement import Gathered, agree, gather, gather_values


def find(comm: MPI.Intracomm) -> Gathered[str]:
    """Collective: a name for each rank's host. Hosts are numbered by their first ranks, so alike in every run."""
    places = gather_values(comm, agree(comm, _own_place))
    numbers = places.numbers
    if len({place[1] for place in places.values}) < len({place[1:] for place in places.values}):
        # Containers that share a host, or hosts that merely share a kernel? The MPI knows.
        numbers = numbers[np.frombuffer(gather(comm, [_first_neighbour(comm)]), np.int64)]
    _, first_ranks, inverse = np.unique(numbers, return_index=True, return_inverse=True)
    firsts = np.sort(first_ranks)
    names = ["/".join(places.values[number]) for number in numbers[firsts]]
    return Gathered(names, np.searchsorted(firsts, first_ranks[inverse]).astype(np.int32))


def meet_neighbours(comm: MPI.Intracomm, hosts: Gathered[str], own: Address) -> dict[int, Address]:
    """Collective: the address of each rank of this host, in the order of rank."""
    number = int(hosts.numbers[comm.rank])
    host = MPI.Intracomm(comm.Split(number, comm.rank)) if len(hosts.values) > 1 else comm
    addresses = dict(zip(np.flatnonzero(hosts.numbers == number).tolist(), gather_values(host, own), strict=True))
    if host is not comm:
        host.Free()
    networks = {each.network_namespace for each in addresses.values()}
    agree(comm, lambda: len(networks) > 1 and address.listen_visibly())
    return addresses


def one_rank_of_each(hosts: Gathered[str], position: int) -> list[int]:
    """In the order of the hosts' numbers: the rank at this position among each host's, counted round and round."""
    sizes = np.bincount(hosts.numbers)
    by_host = np.argsort(hosts.numbers, kind="stable")
    ranks: list[int] = by_host[np.cumsum(sizes) - sizes + position % sizes].tolist()
    return ranks


def _own_place() -> tuple[str, ...]:
    """The name, the kernel and the container. Processes that agree in all are neighbours, whatever the MPI thinks."""
    kernel = Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
    return socket.gethostname(), kernel, str(address.namespace("pid")), str(address.namespace("user"))


def _first_neighbour(comm: MPI.Intracomm) -> int:
    neighbours = MPI.Intracomm(comm.Split_type(MPI.COMM_TYPE_SHARED, comm.rank))
    first = gather(neighbours, [comm.rank])[0]
    neighbours.Free()
    return first
