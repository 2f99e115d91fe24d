from typing import final

from osc_rdma._core.domain import Domain

SIZE: int

@final
class Ledger:
    def __init__(self, ledgers: Domain, rank: int) -> None: ...

def is_first_to_report(ledgers: Domain, name: int) -> bool: ...
