"""Saves a part of the benchmarks' suite `counts`. The arguments are the part, the number of hosts, and the file."""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
from mpi4py import MPI
from support.network import pretend_hosts
from support.reporting import finish
from support.windows import WORLD

import osc_rdma
from benchmarks.harness import Bench, total
from benchmarks.meter import Meter
from benchmarks.results import OURS, Case
from benchmarks.suites import counts


def count_exclusive_lock(bench, meter):
    steps = counts.Steps(bench, meter)
    win = osc_rdma.Win.Allocate(counts.WINDOW_BYTES, comm=WORLD)
    steps.count_repeated("exclusive Lock", partial(counts.lock, win, MPI.LOCK_EXCLUSIVE))
    win.Free()


def race_until_swaps_fail(bench, meter):
    win = osc_rdma.Win.Allocate(16, comm=WORLD)
    win.Lock_all()
    for name, values in {"element": np.ones(1), "stripe": np.ones(2)}.items():  # no instruction adds floats atomically
        before = meter.events()["failed swaps"]
        while not (failed := total(WORLD, meter.events()["failed swaps"] - before)):
            for _ in range(50_000):
                win.Accumulate(values, 0)
        bench.record(Case(name, "failed swaps"), {OURS: failed})
    win.Unlock_all()
    win.Free()


PARTS = {"crowd": counts.count_crowd, "lock": count_exclusive_lock, "race": race_until_swaps_fail}

part, hosts, path = sys.argv[1:]
pretend_hosts(WORLD.size // int(hosts))
bench = Bench(WORLD, {}, part, quick=True, only="")
PARTS[part](bench, Meter(WORLD))
if WORLD.rank == 0:
    figures = {}
    for row in bench.rows:
        figures.setdefault(row.case.group, {})[row.case.name] = row.costs[OURS]
    Path(path).write_text(json.dumps(figures))
finish()
