from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

class Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None: ...
