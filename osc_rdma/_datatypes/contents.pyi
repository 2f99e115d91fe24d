from typing import final

@final
class Contents: ...
