from collections.abc import Callable
from typing import TypeVar

from osc_rdma._transports.ofi.library import Offer

_T = TypeVar("_T")

def with_shorter_queues(core: Offer, step: Callable[[], _T]) -> _T: ...
