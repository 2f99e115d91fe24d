"""Signals for the ranks of a test: Ctrl-C, alarms, and stopping."""

import contextlib
import os
import signal
import threading

from support.process import wait_until_stopped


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


@contextlib.contextmanager
def alarm(handler, after, every=0):
    """Run `handler()` as a signal handler, within the block."""
    signal.signal(signal.SIGALRM, lambda number, frame: handler())
    signal.setitimer(signal.ITIMER_REAL, after, every)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


class AlarmError(Exception):
    pass


def assert_handler_can_raise(call, *arguments):
    """Like `assert_interruptible`, with a handler of the program's own, and with no second thread."""

    def handler():
        raise AlarmError

    try:
        with alarm(handler, 0.1):
            call(*arguments)
    except AlarmError:
        return
    raise AssertionError(f"{call} returned instead of blocking")


@contextlib.contextmanager
def stopped(pid):
    """That rank of the job, and its agent, stand still within the block."""
    os.kill(pid, signal.SIGSTOP)
    try:
        wait_until_stopped(pid)
        yield
    finally:
        os.kill(pid, signal.SIGCONT)
