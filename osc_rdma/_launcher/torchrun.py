"""`--torchrun`: give each rank the environment that torchrun gives its workers.

There is no elastic agent, so rank 0's `init_process_group` serves the rendezvous. Nothing here imports PyTorch.
"""

from __future__ import annotations

import io
import os
import socket
import sys
import uuid

from mpi4py import MPI


def set_environment() -> None:
    """Collective over `MPI.COMM_WORLD`."""
    world = MPI.COMM_WORLD
    host = world.Split_type(MPI.COMM_TYPE_SHARED, world.rank)
    local_rank, local_size = host.rank, host.size
    first_of_host = host.bcast(world.rank)
    host.Free()
    if local_size > 1:
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    # These import NumPy, whose BLAS reads that variable as it is loaded.
    from osc_rdma._core.collective import require_job
    from osc_rdma._team.agreement import agree, broadcast, gather

    require_job(world)
    firsts = sorted(set(gather(world, [first_of_host])))
    address, port, run = broadcast(world, agree(world, lambda: world.rank or _rendezvous(len(firsts) > 1)), 0)
    agree(world, lambda: None if local_rank else _require_known(address))
    variables = {
        "RANK": world.rank,
        "WORLD_SIZE": world.size,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": local_size,
        "GROUP_RANK": firsts.index(first_of_host),
        "GROUP_WORLD_SIZE": len(firsts),
        "ROLE_NAME": "default",
        "ROLE_RANK": world.rank,
        "ROLE_WORLD_SIZE": world.size,
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
        "TORCHELASTIC_RUN_ID": run,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_USE_AGENT_STORE": False,
    }
    os.environ.update({name: str(value) for name, value in variables.items()})
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a log shows at once, as under torchrun's `python -u`
        sys.stdout.reconfigure(line_buffering=True)


def _rendezvous(spans_hosts: bool) -> tuple[str, str, str]:
    """The address, the port and a name for the run. Those of the first two that the user has set are kept."""
    address = os.environ.get("MASTER_ADDR") or (socket.gethostname() if spans_hosts else "127.0.0.1")
    return address, os.environ.get("MASTER_PORT") or str(_reserve_port()), str(uuid.uuid4())


def _reserve_port() -> int:
    """A socket that is bound and never listens keeps the kernel from giving its port away, and lets PyTorch bind it."""
    holder = socket.socket(socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET)
    if holder.family == socket.AF_INET6:
        holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    holder.bind(("", 0))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    port: int = holder.getsockname()[1]
    holder.detach()  # it lasts as long as the process
    return port


def _require_known(address: str) -> None:
    """PyTorch would try again for half an hour."""
    try:
        socket.getaddrinfo(address, None)
    except socket.gaierror as error:
        raise ValueError(
            f"{socket.gethostname()} cannot find rank 0's host {address!r} ({error.strerror}): "
            "set MASTER_ADDR to an address of it"
        ) from None
