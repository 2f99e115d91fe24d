"""Compare osc_rdma.Win with the native window, in one run.

    mpiexec --bind-to core -n 2 python -m benchmarks [SUITE...] [--quick] [--out DIR]

Each suite prints a table and writes SUITE-nRANKS.json, and plots if matplotlib is installed.
"""

import argparse
import sys
import traceback
from pathlib import Path

from mpi4py import MPI

import osc_rdma

from . import machine, plots, table
from .harness import Bench
from .results import NATIVE, OURS, Report
from .suites import ON_REQUEST, SUITES
from .windows import NativeWin


def parse_arguments() -> argparse.Namespace:
    summaries = (f"  {name:12}{str(suite.__doc__).splitlines()[0]}" for name, suite in SUITES.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(["suites:", *summaries]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"default: all but {', '.join(ON_REQUEST)}")
    parser.add_argument("--quick", action="store_true", help="fewer cases and repeats")
    parser.add_argument("--only", default="", metavar="TEXT", help="run only the cases whose title contains TEXT")
    parser.add_argument("--no-native", action="store_true", help="time osc_rdma alone")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results", metavar="DIR")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.suites if name not in SUITES]:
        parser.error(f"no suite named {', '.join(unknown)}; choose from {', '.join(SUITES)}")
    if MPI.COMM_WORLD.size < 2:
        parser.error("needs at least 2 ranks: mpiexec -n 2 python -m benchmarks")
    return arguments


def publish(report: Report, folder: Path) -> None:
    path = folder / f"{report.suite}-n{report.machine['ranks']}.json"
    report.save(path)
    print(f"\n{table.render(report)}\n\nwrote {path}", flush=True)
    if plots.available():
        for picture in plots.draw(report, path.with_suffix(".png")):
            print(f"wrote {picture}", flush=True)
    else:
        print(f"for plots: pip install matplotlib && python -m benchmarks.plots {path}", flush=True)


def main() -> None:
    arguments = parse_arguments()
    comm = MPI.COMM_WORLD
    windows = {OURS: osc_rdma.Win} if arguments.no_native else {NATIVE: NativeWin, OURS: osc_rdma.Win}
    description = machine.describe(comm)
    if comm.rank == 0:
        arguments.out.mkdir(parents=True, exist_ok=True)
    for name in arguments.suites or [name for name in SUITES if name not in ON_REQUEST]:
        bench = Bench(comm, windows, name, quick=arguments.quick, only=arguments.only)
        SUITES[name].run(bench)
        bench.progress.finish()
        if comm.rank == 0 and bench.rows:
            publish(Report(name, arguments.quick, description, bench.rows), arguments.out)
        elif comm.rank == 0:
            print(f"{name}: no case matches {arguments.only!r}", flush=True)
        comm.Barrier()


if __name__ == "__main__":
    try:
        main()
    except Exception:
        # The other ranks would wait for this one for ever.
        traceback.print_exc()
        sys.stderr.flush()
        MPI.COMM_WORLD.Abort(1)
