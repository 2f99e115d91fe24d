from typing import final

from osc_rdma._transports.messages.active_messages import ActiveMessages

@final
class PullingMessages(ActiveMessages): ...
