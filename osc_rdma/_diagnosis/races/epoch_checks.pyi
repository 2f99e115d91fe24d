from typing import final

from osc_rdma._diagnosis.races.checker import Scope

@final
class EpochChecks:
    def __init__(self, scope: Scope) -> None: ...
