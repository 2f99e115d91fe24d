from typing import final

from osc_rdma._transports.ofi.library import Offer

@final
class Port:
    offer: Offer
    name: bytes
    def __init__(
        self, offer: Offer, identity: int, secret: bytes, *, patience: float, is_software: bool, pins_private: bool
    ) -> None: ...
    @property
    def terms(self) -> tuple[str, int, int]: ...
    def counts(self) -> dict[str, int]: ...
