from typing import final

@final
class Pending:
    def wait_in_worker(self) -> None: ...
