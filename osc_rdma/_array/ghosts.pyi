from typing import final

from osc_rdma._array.distribution import Distribution
from osc_rdma._array.rims import Mailbox
from osc_rdma._core.notify import Counters

@final
class Ghosts:
    def __init__(
        self, distribution: Distribution, counters: Counters, periodic: tuple[bool, ...], mailbox: Mailbox
    ) -> None: ...
    def update(self) -> None: ...
    def begin_update(self, holder: object) -> Update: ...

@final
class Update:
    def test(self) -> bool: ...
    def wait(self) -> None: ...
