from typing import final

from osc_rdma._data.access import Access
from osc_rdma._data.workers.client import Link

LARGEST_REQUEST: int

@final
class WorkerAccess(Access):
    def __init__(self, link: Link) -> None: ...

def fill_orders(access: Access, ranks: int, orders: bytearray, size: int) -> bytearray: ...
