from typing import final

@final
class Generalized:
    def query(self, status: object) -> None: ...

@final
class Pending:
    def wait_in_worker(self) -> None: ...
