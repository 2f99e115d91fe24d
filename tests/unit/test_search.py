"""The search for a dead rank comes round to every rank, with few connections, and hangs up on each."""

import pytest
from support.windows import fails_with

from osc_rdma._system.errors import PEER_LOST
from osc_rdma._transports.tcp.search import MOST_PROBES, Search

SIZE = 5000


class Network:
    """Ranks answer at the second poll, unless they are `silent` or `dead`."""

    def __init__(self, silent=(), dead=()):
        self.silent, self.dead = silent, dead
        self.open, self.called, self.most_open = set(), set(), 0

    def dial(self, rank):
        call = Call(self, rank)
        self.open.add(call)
        self.called.add(rank)
        self.most_open = max(self.most_open, len(self.open))
        return call


class Call:
    def __init__(self, network, rank):
        self.network, self.rank, self.polls = network, rank, 0

    def __next__(self):
        self.polls += 1
        if self.rank in self.network.dead:
            raise ConnectionRefusedError("refused")
        return self if self.polls > 1 and self.rank not in self.network.silent else None

    def close(self):
        self.network.open.discard(self)


@pytest.mark.parametrize("silent", [(), range(3)])
def test_healthy_and_stopped_ranks_are_never_lost(silent):
    network = Network(silent)
    search = Search(17, SIZE, network.dial)
    for _ in range(SIZE):
        search.step()
    assert network.called == set(range(SIZE))
    assert network.most_open <= MOST_PROBES
    search.close()
    assert not network.open


def test_a_dead_rank_is_named_and_no_connection_stays():
    network = Network(dead=[4321])
    search = Search(17, SIZE, network.dial)
    with fails_with(PEER_LOST, "rank 4321"):
        for _ in range(SIZE):
            search.step()
    assert not network.open
