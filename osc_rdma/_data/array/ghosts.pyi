from typing import final

from osc_rdma._core.sync.notify import Counters
from osc_rdma._data.array.device_block import DeviceBlock
from osc_rdma._data.array.distribution import Distribution
from osc_rdma._data.array.halos import Mailbox

@final
class Ghosts:
    def __init__(
        self,
        distribution: Distribution,
        counters: Counters,
        periodic: tuple[bool, ...],
        mailbox: Mailbox,
        device: DeviceBlock | None,
    ) -> None: ...
    def end_stream_waits(self) -> None: ...
    def update(self) -> None: ...
    def begin_update(self, holder: object) -> Update: ...

@final
class Update:
    def test(self) -> bool: ...
    def wait(self) -> None: ...
