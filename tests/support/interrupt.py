"""Ctrl-C for a rank, sent to its own process."""

import os
import signal
import threading


def assert_interruptible(call, *arguments):
    """The call blocks without the GIL, which the timer's thread needs, until SIGINT ends it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background inherits SIG_IGN
    timer = threading.Timer(0.15, os.kill, (os.getpid(), signal.SIGINT))
    try:
        timer.start()
        call(*arguments)
    except KeyboardInterrupt:
        return
    finally:
        timer.cancel()
    raise AssertionError(f"{call} returned instead of blocking")
