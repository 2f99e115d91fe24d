"""Find ranks that wait for each other in a cycle. A rank that is only slow gets no message, and has nothing to do.

A stuck rank has one *successor*, whom it waits for. For a lock that is a holder, which has left a notice at the lock.

1. Labels find a likely cycle, by Mitchell and Merritt's method. A rank that gets a new successor takes a label of its
   own, above both ranks' labels. After that it copies any higher one from its successor. So only one rank of a cycle
   sees its own label come back. Labels are words that peers read, and they carry a pulse, which stops with the wait.
2. That rank sends a token along the cycle, as an MPI message. Each rank adds its wait, if it does hold what the one
   before it wants. Two laps with the same waits prove the deadlock.
"""

from __future__ import annotations

import itertools
import json
import math
import secrets
import time
from typing import Any, NamedTuple

from mpi4py import MPI

from osc_rdma._core.domain import Domain
from osc_rdma._diagnosis import output
from osc_rdma._diagnosis.hangs import wait_state
from osc_rdma._system import settings
from osc_rdma._team.collectives import DEADLOCK_TAG

_LOOK_EVERY, _NOTICE_EVERY, _TOKEN_EVERY = 0.1, 1.0, 2.0  # seconds
_SILENCE = 0.7  # seconds without a pulse, after which a rank is no longer stuck
_MOST_NOTICES = 64  # at a time
_PULSE_BITS, _NAME_BITS = 8, 30
_HELD = ("lock", "host lock", "complete")  # the kinds of want whose successor is found by a notice

_name = secrets.randbits(_NAME_BITS)
_pulses = itertools.count()
_label = 0  # the one that this process shows. It never falls
_sending: list[MPI.Request] = []


class Want(NamedTuple):
    domain: Domain
    kind: str
    rank: int  # whose lock, host lock or exposure it is; or else whom the wait is for
    is_reader: bool = False
    step: str = ""  # of the package's code, in a collective call that has several

    def describe(self, successor: int | None = None) -> str:
        rank = output.job_rank(self.domain, self.rank)
        other = "another rank" if successor is None else f"rank {successor}"
        if self.kind == "lock":
            return f"wants the lock of rank {rank}, which {other} holds"
        if self.kind == "host lock" and self.is_reader:
            return f"wants the locks of all ranks, one of which {other} holds"
        if self.kind == "host lock":
            return f"wants an exclusive lock, while {other} holds those of all ranks"
        if self.kind == "complete":
            return f"waits for {other} to call Complete"
        if self.kind in ("anyone", "arrival"):
            return f"waits for all ranks to make this collective call, {other} among them"
        call = {"fence": "reach this fence", "post": "call Post", "free": "free this too"}
        call["ghosts"] = "begin this update of the ghost cells"
        return f"waits for rank {rank} to {call.get(self.kind, 'make this collective call')}"


class Search:
    """For one wait. It outlives that, so it must hold no `Want`: that would keep a freed window."""

    def __init__(self, began: int, site_key: int) -> None:
        self.began, self._site_key = began, site_key
        self._wait = [_name, began]  # names it in tokens
        self._wanted: tuple[object, ...] | None = None  # stands for the want at the last look
        self._successor = -1
        self._word: int | None = None  # the successor's, as last read
        self._heard = -math.inf  # when that last changed
        self._own_label = 0  # none until the successor is seen to be stuck
        self._due = dict.fromkeys((_LOOK_EVERY, _NOTICE_EVERY, _TOKEN_EVERY), 0.0)
        self._notices = 0
        self._is_reported = False

    def step(self, want: Want | None, domains: list[Domain]) -> None:
        if self._is_due(_LOOK_EVERY):
            self._look(want)
            pulse = next(_pulses) % (1 << _PULSE_BITS)
            for domain in domains:
                wait_state.show_label(domain, _label << _PULSE_BITS | pulse)
        if self._is_due(_NOTICE_EVERY):
            self._post_notices(domains)
        for team in {domain.team for domain in domains}:
            while team.may_call_mpi() and (token := _receive(team.comm)):
                self._pass_on(token, want, [domain for domain in domains if domain.team is team])
        _sending[:] = [request for request in _sending if not request.Test()]

    def _is_due(self, period: float) -> bool:
        if time.monotonic() < self._due[period]:
            return False
        self._due[period] = time.monotonic() + period
        return True

    def _is_successor_stuck(self) -> bool:
        return time.monotonic() - self._heard < _SILENCE

    def _look(self, want: Want | None) -> None:
        global _label
        self._choose_successor(want)
        if want is None or self._successor < 0:
            return
        earlier, self._word = self._word, wait_state.read_label(want.domain, self._successor)
        if earlier not in (None, self._word):
            self._heard = time.monotonic()
        theirs = self._word >> _PULSE_BITS
        if not self._is_successor_stuck():
            self._own_label = 0
        elif not self._own_label:
            _label = self._own_label = (max(_label, theirs) >> _NAME_BITS) + 1 << _NAME_BITS | _name
        elif theirs > _label:
            _label = theirs
        elif theirs == self._own_label and not self._is_reported and self._is_due(_TOKEN_EVERY):
            self._send(want, [], None)

    def _choose_successor(self, want: Want | None) -> None:
        """Of several holders, one stays the choice for as long as it is stuck."""
        successor = -1 if want is None else want.rank
        wanted = None if want is None else (id(want.domain), *want[1:])
        if want and want.kind in _HELD:
            is_kept = wanted == self._wanted and self._is_successor_stuck()
            successor = self._successor if is_kept else wait_state.read_notice(want.domain, want.kind, want.rank)
        if (wanted, successor) != (self._wanted, self._successor):
            self._wanted, self._successor = wanted, successor
            self._word, self._heard, self._own_label = None, -math.inf, 0

    def _post_notices(self, domains: list[Domain]) -> None:
        """Where a target must call MPI for this, it could hold up our wait. So there it is done only if asked for."""
        is_asked = settings.checks_races() or settings.hang_report() < math.inf
        notices = [
            (domain, kind, rank)
            for domain in domains
            if is_asked or not ((transport := domain.plan.atomic_domain) and transport.capabilities.needs_target)
            for kind, rank, _ in wait_state.held(domain)
        ]
        for _ in range(min(len(notices), _MOST_NOTICES)):
            self._notices += 1
            wait_state.post_notice(*notices[self._notices % len(notices)])

    def _send(self, want: Want | None, lap: list[Any], last_lap: list[Any] | None) -> None:
        if not (want and self._is_successor_stuck() and want.domain.team.may_call_mpi()):
            return
        domain = want.domain
        entry = {
            "wait": self._wait,
            "want": [domain.number, want.kind, want.rank, want.is_reader],
            "step": want.step or hash(tuple(domain.team.nonces)),
            "rank": output.job_rank(domain, domain.rank),
            "source": output.source(self._site_key),
            "why": want.describe(output.job_rank(domain, self._successor)),
        }
        message = json.dumps({"lap": [*lap, entry], "last_lap": last_lap}).encode()
        _sending.append(domain.team.comm.Isend(message, self._successor, DEADLOCK_TAG))

    def _pass_on(self, token: dict[str, Any], want: Want | None, domains: list[Domain]) -> None:
        lap = token["lap"]
        if not _is_kept_waiting(domains, *lap[-1]["want"]):
            return
        if self._wait not in [entry["wait"] for entry in lap]:
            self._send(want, lap, token["last_lap"])
        elif lap[0]["wait"] != self._wait or self._is_reported or _is_one_collective(lap):
            return
        elif lap != token["last_lap"]:
            self._send(want, [], lap)
        else:
            self._is_reported = True
            _report(lap, domains[0])


def _receive(comm: MPI.Intracomm) -> Any:
    status = MPI.Status()
    message = comm.Improbe(MPI.ANY_SOURCE, DEADLOCK_TAG, status)
    if message is None:
        return None
    message.Recv(text := bytearray(status.Get_count()))
    return json.loads(text)


def _is_kept_waiting(domains: list[Domain], number: int, kind: str, rank: int, is_reader: bool) -> bool:
    """Whether this rank holds what a token's sender wants. A signal that it had sent would long have arrived."""
    if kind not in _HELD:
        return True
    for domain in (each for each in domains if each.number == number):
        for held_kind, held_rank, as_reader in wait_state.held(domain):
            if kind == held_kind == "host lock":  # any rank of its host may serve it
                hosts = domain.team.hosts.numbers
                if hosts[rank] == hosts[held_rank] and as_reader != is_reader:
                    return True
            elif (kind, rank) == (held_kind, held_rank) and not (as_reader and is_reader):
                return True
    return False


def _is_one_collective(lap: list[Any]) -> bool:
    """Then all ranks have come, and it is the collective that takes long. The barrier of an arrival never does."""
    return all((entry["want"][1], entry["step"]) == ("anyone", lap[0]["step"]) for entry in lap)


def _report(lap: list[Any], domain: Domain) -> None:
    first = min(range(len(lap)), key=lambda index: lap[index]["rank"])
    lines: list[str] = []
    for entry in lap[first:] + lap[:first]:
        lines += f"rank {entry['rank']} at {entry['source']}", f"  {entry['why']}"
    who = f"{len(lap)} ranks wait for each other" if len(lap) > 1 else "a rank waits for itself"
    output.say(f"deadlock: {who}", *lines)
    if settings.checks_races():
        time.sleep(0.3)  # launchers drop output that is still in a pipe at an abort
        (MPI.COMM_WORLD if MPI.Is_initialized() else domain.team.comm).Abort(1)
