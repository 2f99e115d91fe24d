"""What one operation costs when all ranks work at once. The bounds are the same at 2, 8 and 32 ranks.

The counts are those of the benchmarks' suite `counts`: the sum over all ranks, divided by their operations. The jobs
run on two processors, so most have ranks that yield and sleep. Idle system calls, and the agent's wake-ups by the
clock, then go by the time that a rank waits for a processor, and have no bound. All else is caused by an operation.
"""

import functools
import json
import os
import subprocess
from dataclasses import dataclass

import pytest
from support.launch import TESTS, YIELDING, assert_finished, run_program
from support.plugins import search_path

PROCESSORS = sorted(os.sched_getaffinity(0))[:2]
# The agent's tick, once a millisecond, may send a batch just before its flush, which then needs one of its own.
SPLIT = 1.25
STRAYS = 0.05  # what is done for a request that was under way when the counting began
MIB = 64  # pieces of 16 KiB. No full segment on loopback, fragment in a ring or chunk of `cma` is smaller


@dataclass(frozen=True)
class Needs:
    """The most that one operation needs."""

    messages: float = 2  # if its target is on another host: a request and its reply
    batches: float = 1  # if its target is a neighbour's ordinary memory, and rings carry it
    copies: float = 1  # system calls of its own: those of `cma`, if that carries it instead
    stripes: int = 0  # of the accumulate lock, which it may take
    signals: int = 0  # changes of words on which neighbours may sleep


# A lock and an unlock are a round trip each, and so is the get. The put travels with the unlock. The lock's words are
# changed to try, to withdraw, to join and to leave the queue, and to release: on the target's lock and on its host's.
LOCKED_INCREMENT = Needs(messages=6, batches=2, copies=2, signals=10)
NEEDS = {
    "ring put, 8 B": Needs(),
    "ring put, 1 MiB": Needs(messages=MIB + 2, batches=MIB + 1, copies=MIB),
    "random get": Needs(),
    "random swap": Needs(),
    # 256 share a flush. Each of at most 31 targets has one round trip, and one batch more if the tick comes first.
    # The first 16 go by `cma`, as a get and a put, before they are known for a stream.
    "random additions": Needs(messages=3 * 31 / 256, batches=2 * 31 / 256, copies=2 * 2 * 16 / 256, stripes=1),
    "random lock": LOCKED_INCREMENT,
    "hot counter": Needs(copies=2, stripes=1),
    "hot add, 64 KiB": Needs(messages=4 + 2, batches=4 + 1, copies=0, stripes=4),
    "hot get, 1 MiB": Needs(messages=MIB + 2, batches=MIB + 1, copies=MIB),
    "hot lock": LOCKED_INCREMENT,
    "hot readers": Needs(messages=4, signals=1),  # the get travels with the unlock
    "Lock_all and a put": Needs(signals=1),
    # With two neighbours, at most one is on another host. The tick may well come between a put and its epoch's end.
    "Fence, 1 KiB to neighbours": Needs(messages=3, batches=2 * 2, copies=2),
    "Fence, 8 KiB to all": Needs(messages=3, batches=2),
    # A post, and the put with the signal of its completion.
    "Post and Start, 1 KiB to neighbours": Needs(messages=3, batches=2 * 2, copies=2, signals=2 * 2),
    # A small block lies in a segment that is mapped already. The collectives are the MPI's, or in shared memory.
    # Deferring Ctrl-C takes four calls of `sigaction`, in each of the two calls at most.
    "create and free": Needs(messages=0, batches=0, copies=8, signals=4),
}


def most_messages(name, ranks):
    """On two hosts. Rank 0 is on the other one for half of the ranks, and so are at most `far` of other targets."""
    far = 1 / 2 if name.startswith("hot") else ranks / 2 / (ranks - 1)
    # Lock_all asks the other host, is answered, and releases. A round of a barrier at distance d crosses over for 2d of
    # the ranks, so all rounds together cost a rank less than 2.
    beside = 3 if name.startswith("Lock_all") else 2 / operations(name, ranks) if name.startswith("Fence") else 0
    return SPLIT * far * NEEDS[name].messages + beside


def operations(name, ranks):
    """That share a `Fence`."""
    return ranks - 1 if name.endswith("to all") else 1


def bounds(name, flavor, ranks, hosts, counts):
    needs, is_mapped = NEEDS[name], flavor == "allocate"
    messages, batches = counts["messages"], counts["ring batches"]
    copies = needs.copies if not is_mapped or name == "create and free" else 0
    # The one cost that grows, and only where ranks sleep: a barrier signals a partner in each of its rounds.
    rounds = (ranks - 1).bit_length() / operations(name, ranks) if name.startswith("Fence") else 0
    return {
        "messages": most_messages(name, ranks) if hosts > 1 else 0,
        "ring batches": 0 if is_mapped else SPLIT * needs.batches,
        # A message is sent, found by epoll and peeked at; then found again, taken, and not acknowledged. For a batch
        # the agent's pipe is written and read, and the agent may change processors. The pipe also starts its tick.
        "system calls": copies + 6 * messages + 3 * batches + 2 * counts["agent wake-ups by request"] + STRAYS,
        # The target's agent, to serve it, and the origin's, to start its tick.
        "agent wake-ups by request": 2 * (messages + batches) + STRAYS,
        # Whoever changes a word, or serves a ring, wakes those that sleep on it.
        "futex wakes": needs.signals + rounds + SPLIT * (messages + batches) + STRAYS,
        # A swap is tried only on a stripe that was just seen free. So each taking defeats at most the thread on the
        # other processor. A single integer needs no swap, unless `cma` adds to it, under its stripe.
        "failed swaps": 0 if is_mapped and needs.stripes == 1 else needs.stripes,
    }


@pytest.fixture(scope="module")
def counted(tmp_path_factory):
    """Runs a part of `counted_crowd`, once for all tests."""
    folder = tmp_path_factory.mktemp("crowd")
    for name in ("benchmarks", "examples"):  # without the source of the package, which may be an installed one
        (folder / name).symlink_to(TESTS.parent / name)
    library, source = folder / "system_calls.so", folder / "benchmarks" / "system_calls.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    options = {
        "around_job": ("taskset", "-c", ",".join(map(str, PROCESSORS))),
        "around_rank": ("env", f"LD_PRELOAD={os.environ.get('LD_PRELOAD', '')} {library}"),
        "PYTHONPATH": search_path(folder),
    }

    @functools.cache
    def run(part, ranks, hosts):
        path = folder / f"{part}-{ranks}-{hosts}.json"
        assert_finished(run_program("counted_crowd", ranks, part, hosts, path, **options, **YIELDING))
        return json.loads(path.read_text())

    return run


@pytest.mark.parametrize("hosts", [1, 2])
@pytest.mark.parametrize("ranks", [2, 8, 32])
def test_each_count_keeps_its_bound(counted, ranks, hosts):
    cases, excesses = counted("crowd", ranks, hosts), []
    assert len(cases) == 2 * len(NEEDS)
    for case, counts in cases.items():
        _, flavor, name = case.split(", ", 2)
        for count, most in bounds(name, flavor, ranks, hosts, counts).items():
            if counts[count] > most:
                excesses.append(f"{case}: {counts[count]:.3g} {count}, and at most {most:.3g} are allowed")
    assert not excesses, "\n".join(excesses)


def test_a_contended_exclusive_lock_takes_at_most_four_messages(counted):
    """A request and the grant; a release and its acknowledgement. Of 32 ranks, 30 are on other hosts than the lock."""
    assert 2 * 30 / 32 <= counted("lock", 32, 16)["exclusive Lock"]["messages"] <= 4


def test_the_meter_sees_what_an_operation_must_do(counted):
    """Or else a bound would hold for nothing. A swap on ordinary memory needs its target, which mostly sleeps."""
    far, near = (counted("crowd", *job)["crowd, create, random swap"] for job in [(2, 2), (32, 1)])
    assert far["messages"] >= 2
    assert far["system calls"] >= 2 * 2
    assert near["ring batches"] >= 0.99  # threads may lose a count
    assert near["agent wake-ups"] > 0
    assert near["agent wake-ups by request"] > 0
    assert near["futex wakes"] > 0
    assert near["idle system calls"] > 0


@pytest.mark.skipif(len(PROCESSORS) < 2, reason="a race needs two processors")
def test_the_meter_sees_swaps_that_fail(counted):
    failed = counted("race", 2, 1)
    assert failed["element"]["failed swaps"] > 0
    assert failed["stripe"]["failed swaps"] > 0
