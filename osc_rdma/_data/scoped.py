"""The `with` of arrays, stores and dicts. This module needs no MPI."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from typing_extensions import Self


class Scoped:
    def free(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:  # the other ranks may not have failed, and waiting for them would hide the error
            self.free()
