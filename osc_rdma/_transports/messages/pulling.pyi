from typing import final

from osc_rdma._transports.messages.messenger import Messenger

@final
class PullingMessenger(Messenger): ...
