from typing_extensions import disjoint_base

from osc_rdma._transports.python_endpoint import PythonEndpoint

@disjoint_base
class NativeAtomics(PythonEndpoint):
    def swap(self, address: int, key: int, expected: int, value: int) -> int: ...
