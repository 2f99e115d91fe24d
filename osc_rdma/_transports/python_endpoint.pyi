from typing_extensions import disjoint_base

from osc_rdma._transports.endpoint import Endpoint

@disjoint_base
class PythonEndpoint(Endpoint):
    def takes(self, element: tuple[int, int]) -> bool: ...
    def expect_flush(self) -> None: ...

def has_finished(part: object) -> bool: ...
