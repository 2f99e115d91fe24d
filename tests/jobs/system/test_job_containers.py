"""What a container or a batch system hides from a rank, or denies it, changes no result."""

import os
import shutil

import pytest
from support.launch import assert_finished, assert_finished_or_skip, run, run_program, run_python

AS_ROOT = ["--user", "--map-root-user"] if os.geteuid() else []
WITHOUT_PTRACE = [] if os.geteuid() else ["setpriv", "--bounding-set=-sys_ptrace", "--inh-caps=-sys_ptrace"]
HIDE_PROCESSES = ["sh", "-c", 'mount -t proc -o hidepid=2,gid=1 proc /proc && exec "$@"', "sh"]
OWN_NAME = ["sh", "-c", 'hostname "container$$" && exec "$@"', "sh"]
CONTAINERS = {
    "user namespaces": ["unshare", "--user", "--map-root-user"],
    "pid namespaces": ["unshare", *AS_ROOT, "--pid", "--fork", "--kill-child", "--mount-proc"],
    "hidepid": ["unshare", "--mount", *HIDE_PROCESSES, "unshare", "--user", "--map-root-user"],
    "host names": ["unshare", "--user", "--map-root-user", "--uts", *OWN_NAME],
    "network namespaces": [
        "unshare",
        "--user",
        "--map-root-user",
        "--net",
        "sh",
        "-c",
        'ip link set lo up; "$@"',
        "sh",
    ],
}
# Much of the MPIs' own shared memory needs what these containers deny.
SETTINGS = {
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "MPIR_CVAR_CH4_CMA_ENABLE": "0",
    "FI_TCP_IFACE": "lo",
    "FI_SOCKETS_IFACE": "lo",
    "OMPI_MCA_btl": "self,tcp",
    "OMPI_MCA_btl_tcp_if_include": "lo",
}


def run_in(container, *arguments):
    if container and (not shutil.which(container[0]) or run([*container, "true"]).status != 0):
        pytest.skip("this kind of container is not allowed here")
    outcome = run_program("in_containers", 2, *arguments, around_rank=container, **SETTINGS)
    barrier = "from mpi4py import MPI; MPI.COMM_WORLD.Barrier()"
    if outcome.status and run_python(2, "-c", barrier, around_rank=container, **SETTINGS).status:
        pytest.skip("the MPI itself does not work there")
    assert_finished_or_skip(outcome)


@pytest.mark.parametrize("kind", CONTAINERS)
def test_ranks_in_separate_containers_map_each_other(kind):
    run_in(CONTAINERS[kind])


@pytest.mark.parametrize("turn", [0, 1], ids=["from the start", "after the first windows"])
def test_ranks_that_cannot_be_dumped_map_each_other(turn):
    run_in(WITHOUT_PTRACE, f"undumpable from turn {turn}")


def test_a_stranger_is_lent_no_descriptor():
    assert_finished(run_program("lender_guards", 1))
