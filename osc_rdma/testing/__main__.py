"""`python -m osc_rdma.testing NAME`: check a transport. Unless it is under a launcher already, it starts `mpiexec`."""

from __future__ import annotations

import argparse
import os
import sys

_LAUNCHED = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")
# Open MPI refuses more ranks than cores unless told; the first is for version 4, the second for 5.
_OVERSUBSCRIBE = {"OMPI_MCA_rmaps_base_oversubscribe": "1", "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe"}


def _main() -> None:
    parser = argparse.ArgumentParser("python -m osc_rdma.testing", description="Check that a transport conforms.")
    parser.add_argument("name", help="a built-in or installed transport")
    parser.add_argument("-n", dest="ranks", type=int, default=3, help="ranks to start (default: 3)")
    parser.add_argument("--time-limit", type=float, default=30, metavar="SECONDS", help="for each check (default: 30)")
    parser.add_argument("--launched", action="store_true", help="this process is a rank already: start no mpiexec")
    options = parser.parse_args()
    if options.ranks < 2 or not 0 < options.time_limit <= 86400:
        parser.error("the checks need 2 ranks or more, and a time limit above 0 and up to 86400")

    if options.launched or any(name in os.environ for name in _LAUNCHED):
        from osc_rdma.testing._runner import run

        sys.exit(run(options.name, options.time_limit))
    command = ["mpiexec", "-n", str(options.ranks), sys.executable, "-m", "osc_rdma.testing", "--launched"]
    try:
        os.execvpe(command[0], [*command, *sys.argv[1:]], _OVERSUBSCRIBE | os.environ)
    except OSError as error:
        parser.error(f"cannot start mpiexec ({error.strerror}): run this command under your launcher")


if __name__ == "__main__":
    _main()
