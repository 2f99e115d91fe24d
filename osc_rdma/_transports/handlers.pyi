from typing import final

from osc_rdma._memory.hash_table import Table

@final
class Mailboxes:
    def __new__(cls, control: int, table: Table) -> Mailboxes: ...
