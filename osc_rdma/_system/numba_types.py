"""Let Numba find a class's type, without loading either before it is needed."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

_load = functools.cache(importlib.import_module)


def numba_type(module: str) -> Any:
    """The property `_numba_type_`, which Numba asks an argument for. `module` has a function `type_of`."""

    def find(thing: object) -> Any:
        if "numba" not in sys.modules:  # whoever asks is listing attributes
            raise AttributeError("_numba_type_")
        return _load(module).type_of(thing)

    return property(find)
