"""`intended_race`, by which a program tells `--check` that it means its accesses to race."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator

from osc_rdma._system.package_lock import locked

threads: set[int] = set()  # that are within the block


def is_intended() -> bool:
    return threading.get_ident() in threads


@locked
def _judge_stores() -> None:
    if order := sys.modules.get("osc_rdma._diagnosis.races.order"):  # only `--check` loads it
        order.begin_event()
        order.end_event()


@contextlib.contextmanager
def intended_race() -> Iterator[None]:
    """`--check` reports no race of an access that this thread begins in the block, and takes it to synchronise."""
    if is_intended():
        yield
        return
    _judge_stores()
    threads.add(threading.get_ident())
    try:
        yield
    finally:
        try:
            _judge_stores()
        finally:
            threads.discard(threading.get_ident())
