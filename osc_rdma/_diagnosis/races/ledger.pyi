from osc_rdma._core.domain import Domain

SIZE: int

def is_first_to_report(ledgers: Domain, name: int) -> bool: ...
