from typing import final

@final
class Bytes: ...

@final
class Operation: ...
