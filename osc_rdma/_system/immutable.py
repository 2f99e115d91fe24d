"""Change mpi4py's own classes. A subclass would not reach the objects that mpi4py makes, nor names already imported."""

from __future__ import annotations

import ctypes
import gc
from collections.abc import Mapping


def set_attributes(cls: type, attributes: Mapping[str, object]) -> None:
    """`setattr`, for a type that refuses it. Subclasses inherit the change."""
    (namespace,) = gc.get_referents(vars(cls))
    replaced = [namespace.get(name) for name in attributes]  # the interpreter's caches only borrow these
    namespace.update(attributes)
    ctypes.PyDLL(None).PyType_Modified(ctypes.py_object(cls))
    del replaced
