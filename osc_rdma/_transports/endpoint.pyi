from typing import final

from typing_extensions import disjoint_base

@final
class Atomic: ...

@disjoint_base
class Endpoint:
    @property
    def name(self) -> str: ...
    @property
    def operations(self) -> int: ...
    @property
    def bytes(self) -> int: ...
    @property
    def waits(self) -> int: ...
