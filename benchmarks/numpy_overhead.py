"""Measure what `--share-numpy` costs ordinary NumPy work.

    python benchmarks/numpy_overhead.py [--quick] [--json FILE]

The workloads run in subprocesses, alternately plain and under `python -m osc_rdma --share-numpy`. Each figure is the
median over the subprocesses. A ratio above 1 means that the shareable allocator is slower.
"""

import argparse
import json
import statistics
import subprocess
import sys
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

Workload = Callable[[], object]

MIB = 1 << 20
LAUNCHERS = {"plain": [], "shared": ["-m", "osc_rdma", "--share-numpy"]}


def temporaries(nbytes: int) -> Workload:
    a, b = np.ones(nbytes // 8), np.ones(nbytes // 8)
    return lambda: (a + b) * (a - b)


def many_live_arrays() -> Workload:
    lengths = np.random.default_rng(1).integers(1, 2000, size=1000).tolist()
    return lambda: [np.ones(length) for length in lengths]


def untouched_zeros(nbytes: int) -> Workload:
    return lambda: np.zeros(nbytes // 8)


def filled_zeros(nbytes: int) -> Workload:
    return lambda: np.zeros(nbytes // 8).fill(1)


def workloads(quick: bool) -> dict[str, Callable[[], Workload]]:
    """Return the set-up of each workload, so that only one holds memory at a time."""
    large = (1, 16) if quick else (1, 4, 16, 64, 256)
    return {
        **{f"temporaries, {size} B": partial(temporaries, size) for size in (64, 4096, 65536)},
        "1,000 live arrays up to 16 kB": many_live_arrays,
        **{f"temporaries, {size} MiB": partial(temporaries, size * MIB) for size in large},
        "np.zeros, 4096 B": partial(untouched_zeros, 4096),
        **{f"np.zeros, {size} MiB, untouched": partial(untouched_zeros, size * MIB) for size in large},
        **{f"np.zeros, {size} MiB, filled": partial(filled_zeros, size * MIB) for size in large},
    }


def microseconds(workload: Workload) -> float:
    timer, count = timeit.Timer(workload), 1
    workload()
    while timer.timeit(count) < 0.01:
        count *= 2
    return 1e6 * statistics.median(timer.repeat(3, count)) / count


def run_worker(launcher: str, quick: bool) -> dict[str, float]:
    command = [sys.executable, *LAUNCHERS[launcher], __file__, "--worker", *(["--quick"] if quick else [])]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    figures: dict[str, float] = json.loads(output)
    return figures


def compare(quick: bool) -> dict[str, dict[str, float]]:
    runs: dict[str, list[dict[str, float]]] = {launcher: [] for launcher in LAUNCHERS}
    order, rounds = list(LAUNCHERS), 3 if quick else 7
    for number in range(1, rounds + 1):
        print(f"round {number} of {rounds}", file=sys.stderr, flush=True)
        for launcher in order:
            runs[launcher].append(run_worker(launcher, quick))
        order.reverse()
    return {
        name: {launcher: statistics.median(run[name] for run in runs[launcher]) for launcher in LAUNCHERS}
        for name in workloads(quick)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="fewer sizes and rounds")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the microseconds to this file")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        print(json.dumps({name: microseconds(set_up()) for name, set_up in workloads(arguments.quick).items()}))
        return
    figures = compare(arguments.quick)
    print(f"{'':32}{'plain, µs':>14}{'shared, µs':>14}{'ratio':>8}")
    for name, costs in figures.items():
        print(f"{name:32}{costs['plain']:14,.2f}{costs['shared']:14,.2f}{costs['shared'] / costs['plain']:8.2f}")
    if arguments.json:
        arguments.json.write_text(json.dumps(figures, indent=1) + "\n")


if __name__ == "__main__":
    main()
