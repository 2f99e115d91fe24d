from osc_rdma._core.domain import Domain
from osc_rdma._memory.view import View
from osc_rdma._transports.endpoint import Completion

def put_or_get(domain: Domain, is_put: bool, rank: int, offset: int, view: View) -> Completion: ...
