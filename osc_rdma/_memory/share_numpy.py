"""Allocate all NumPy arrays of a program from the shareable heap."""

from __future__ import annotations

import threading

from osc_rdma._memory import numpy_allocator


def share_numpy() -> None:
    """NumPy keeps its allocator in a context variable, which a new thread doesn't inherit, so each thread sets it."""
    numpy_allocator.use()
    bootstrap = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def bootstrap_sharing(thread: threading.Thread) -> None:
        numpy_allocator.use()
        bootstrap(thread)

    threading.Thread._bootstrap_inner = bootstrap_sharing  # type: ignore[attr-defined]
