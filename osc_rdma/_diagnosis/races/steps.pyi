from typing import final

from osc_rdma._diagnosis.races.checker import Scope

@final
class Steps:
    def __init__(self, scope: Scope) -> None: ...
