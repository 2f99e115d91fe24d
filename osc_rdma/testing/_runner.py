"""Run the checks on all ranks. The first failure ends the job, since others may be waiting for this rank."""

from __future__ import annotations

import faulthandler
import os
import threading
import time
import traceback
from collections.abc import Callable

from osc_rdma._team.team import Team
from osc_rdma._transports.interface import Reach
from osc_rdma._transports.selection import Selection
from osc_rdma.testing import _features, _primitives
from osc_rdma.testing._checks import RANK, WORLD, Failure

_STDOUT, _STDERR = 1, 2
_GRACE = 5  # seconds more for a check that hangs with the GIL held, and so keeps the timer from running


def run(name: str, seconds: float) -> int:
    """Collective: return the exit status."""
    team = Team.of(WORLD)
    selection = Selection.of(team)
    verdicts = selection.verdicts
    verdict = verdicts.get(name, f"it is not installed; the installed ones are {', '.join(verdicts)}")
    if team.size < 2:
        verdict = "a job of one rank uses no transport"
    if not isinstance(verdict, str) and selection.transports[name].capabilities.devices:
        verdict = "the checks use host memory. On a GPU, run `pytest tests/jobs/gpu` in the source tree"
    if not isinstance(verdict, str):
        transport = selection.transports[name]
        is_confined = transport.capabilities.reach is Reach.HOST and team.spans_hosts
        verdict = "it reaches no other host" if is_confined else selection.failure_of(transport) or verdict
    if isinstance(verdict, str):
        _announce(f"FAIL {name} cannot be checked: {verdict}")
        return 1
    checks = [*_primitives.checks(transport), *_features.checks(transport)]
    for title, check in checks:
        label = title.replace("_", " ")
        _run_check(label, check, seconds)
        _announce(f"pass {label}")
    _announce(f"{name} passed all {len(checks)} checks on {team.size} ranks")
    return 0


def _run_check(label: str, check: Callable[[], None], seconds: float) -> None:
    def overrun() -> None:
        faulthandler.dump_traceback(_STDERR)
        _fail(label, f"still running after {seconds:g} s")
        os._exit(1)  # MPI may not be called from this thread

    timer = threading.Timer(seconds, overrun)
    timer.start()
    faulthandler.dump_traceback_later(seconds + _GRACE, exit=True)
    try:
        check()
        WORLD.Barrier()
    except Exception as error:
        _fail(label, str(error) if isinstance(error, Failure) else f"\n{traceback.format_exc()}")
        WORLD.Abort(1)
    finally:
        timer.cancel()
        faulthandler.cancel_dump_traceback_later()


def _fail(label: str, reason: str) -> None:
    os.write(_STDOUT, f"FAIL {label}: on rank {RANK}, {reason}\n".encode())
    time.sleep(0.2)  # launchers drop output that is still in a pipe when a job ends badly


def _announce(line: str) -> None:
    if RANK == 0:
        os.write(_STDOUT, f"{line}\n".encode())
