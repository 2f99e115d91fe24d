"""What becomes of a wait that has lasted a second: it finds out what it waits for, and whether that can ever come."""

from __future__ import annotations

import contextlib
import sys
import threading
from typing import Any

from mpi4py import MPI

from osc_rdma._core.domain import Domain, FenceAwaited, live
from osc_rdma._diagnosis import output
from osc_rdma._diagnosis.hangs import wait_state
from osc_rdma._diagnosis.hangs.deadlocks import Search, Want
from osc_rdma._diagnosis.sites import current_site
from osc_rdma._system import settings, wait
from osc_rdma._team.team import Team

_STUCK_AFTER = 1.0  # seconds


class _Thread(threading.local):
    """Each thread has its own."""

    is_watching = False  # the waits of a watcher are not watched
    reported = 0  # when the last wait that was reported as long began
    search: Search | None = None  # of the last wait that was stuck


_thread = _Thread()


def watch() -> None:
    seconds = _STUCK_AFTER
    with contextlib.suppress(MPI.Exception):  # which the first window raises on all ranks
        seconds = min(seconds, settings.hang_report())
    wait.watch_long_waits(_on_long_wait, seconds)


def _on_long_wait(progress: wait.Progress, rank: int, cause: Any, word: int, began: int) -> None:
    if _thread.is_watching or wait.is_background_thread() or MPI.Is_finalized():
        return
    _thread.is_watching = True
    try:
        with contextlib.suppress(MPI.Exception):  # a lost peer is for the wait itself to find
            _look_into(progress, rank, cause, word, began)
    finally:
        _thread.is_watching = False


def _look_into(progress: wait.Progress, rank: int, cause: Any, word: int, began: int) -> None:
    seconds = wait.seconds_since(began)
    domains = [domain for domain in list(live) if not domain.closed]
    if isinstance(cause, tuple) and cause[0] is not None:
        want = _want_in_collective(domains, *cause)
    else:
        want = cause and _want_of([each for each in domains if each.team is progress], rank, cause, word)
    if seconds >= settings.hang_report() and _thread.reported != began:
        _thread.reported = began
        _report_long_wait(progress, want, seconds)
    if seconds < _STUCK_AFTER or cause is None:
        return
    for domain in domains:
        if domain.closing is cause and domain.fences and domain.fences.is_awaited():
            raise FenceAwaited
    if _thread.search is None or _thread.search.began != began:
        _thread.search = Search(began, current_site().key)
    if _is_only_program_thread():
        _thread.search.step(want, domains)


def _is_only_program_thread() -> bool:
    """Another thread might yet end the wait. Daemons are taken to be libraries' own, which make no window calls."""
    own = threading.current_thread()
    return all(thread is own or thread.daemon or not thread.is_alive() for thread in threading.enumerate())


def _want_of(domains: list[Domain], rank: int, cause: Any, word: int) -> Want | None:
    """`domains` are those of the team that waits."""
    for domain in domains:
        if awaited := wait_state.awaited(domain, cause, word):
            kind, owner, is_reader = awaited
            return Want(domain, kind, rank if kind in ("fence", "post") else owner, is_reader)
        if (late := wait_state.late_partner(domain, cause)) is not None:
            return Want(domain, "ghosts", late) if late >= 0 else None
        if domain.closing is cause:  # a peer may close the window's own transport while we read through it
            return None if domain.plan.atomic_domain else Want(domain, "free", rank)
    if not domains:
        return None
    # The MPI doesn't say whom its collective waits for. The rank before this one is either late, or waits for the same.
    oldest = min(domains, key=lambda domain: domain.number)
    return Want(oldest, "collective", rank) if rank >= 0 else Want(oldest, "anyone", (oldest.rank - 1) % oldest.size)


def _want_in_collective(domains: list[Domain], comm: MPI.Intracomm, is_arrival: bool) -> Want | None:
    """A step of a collective call, on any communicator. The oldest domain that has the rank before this one serves."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals is globals():
        frame = frame.f_back
    step = f"{frame.f_code.co_name}:{frame.f_lineno}"
    for domain in sorted(domains, key=lambda domain: domain.number):
        own, theirs = comm.Get_group(), domain.team.comm.Get_group()
        (rank,) = own.Translate_ranks([(comm.rank - 1) % comm.size], theirs)
        own.Free()
        theirs.Free()
        if rank != MPI.UNDEFINED:
            return Want(domain, "arrival" if is_arrival else "anyone", rank, step=step)
    return None


def _report_long_wait(progress: wait.Progress, want: Want | None, seconds: float) -> None:
    team_rank = progress.rank if isinstance(progress, Team) else 0
    rank = MPI.COMM_WORLD.rank if MPI.Is_initialized() else team_rank  # a program may use only sessions
    lines = [f"at {output.source(current_site().key)}", *([want.describe()] if want else [])]
    output.say(f"long wait: rank {rank} has waited for {seconds:.1f} s", *lines)
