"""Looks at this process's own port of `ofi`."""

import contextlib

from osc_rdma._team.team import Team
from support import network
from support.limited import Card
from support.windows import WORLD


def hosts_with_cards(profile, **changes):
    """Before the first window: give each rank a host of its own, with a card."""
    network.pretend_hosts(1)
    return Card(profile, **changes)


def port():
    return Team.existing(WORLD).transports.transports["ofi"].port


@contextlib.contextmanager
def counted():
    """Gives a dictionary that is then filled with the work of the block."""
    before, work = port().counts(), {}
    yield work
    work.update({name: count - before[name] for name, count in port().counts().items()})


def work_of(win, rank, operation, rounds=20):
    """The usual work of an operation with its flush. A slow round may add a ping, which is rounded away."""
    with counted() as work:
        for _ in range(rounds):
            operation()
            win.Flush(rank)
    return {name: count // rounds for name, count in work.items() if count >= rounds}
