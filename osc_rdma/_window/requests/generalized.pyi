from typing import final

@final
class Generalized: ...
