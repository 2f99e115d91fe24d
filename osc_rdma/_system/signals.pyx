"""Put off the program's signal handlers while the main thread holds something that they, or peers, may need.

Python runs a handler between any two bytecodes, and has no switch for that. So from `defer` to `resume` each handler is
replaced by a stand-in that notes its signal. Ctrl-C's own handler stays: it only raises, and so frees what is held.
A `Deferral` is stricter, for steps that must not be left half done: it puts off Ctrl-C too, however long a wait lasts.
Other threads run no handlers, and nothing here concerns them.
"""

import _signal  # not `signal`, whose wrappers are bytecode
import os
import threading

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.pythread cimport PyThread_get_thread_ident
from posix.signal cimport sigaction, sigaction_t

cdef tuple NUMBERS = tuple(range(1, _signal.NSIG))
cdef object handler_of = _signal.getsignal, set_handler = _signal.signal, CTRL_C = _signal.default_int_handler
cdef unsigned long main_thread = threading.main_thread().ident
cdef int depth = 0          # calls of `defer` that have had no `resume`
cdef int overdue_calls = 0  # of `run_anyway`, in progress
cdef list stand_ins = None  # None unless the handlers have been replaced
cdef dict noted = {}        # by signal: the handler, and its frame


@cython.final
@cython.internal
cdef class StandIn:
    cdef int number
    cdef object handler
    cdef dict notes  # `noted`, or a `Deferral`'s own

    def __call__(self, number, frame):
        if depth or self.notes is not noted:
            self.notes[number] = self.handler, frame
        else:
            self.handler(number, frame)


cdef inline bint is_main() noexcept:
    return <unsigned long>PyThread_get_thread_ident() == main_thread


cdef list handled_signals(bint with_ctrl_c):
    cdef list numbers = []
    for number in NUMBERS:
        handler = handler_of(number)
        if callable(handler) and (with_ctrl_c or handler is not CTRL_C):
            numbers.append(number)
    return numbers


cdef int replace_at_once(int number, handler) except -1:
    """Change only Python's side: a library may have its own handler in front, or its own flags."""
    cdef sigaction_t action
    sigaction(number, NULL, &action)
    set_handler(number, handler)  # which first runs the handlers that are due
    sigaction(number, &action, NULL)
    return 0


cdef list replace_handlers(dict notes, bint with_ctrl_c):
    cdef list replaced = []
    cdef StandIn stand_in
    PyErr_CheckSignals()  # first, since a handler may change the handlers
    try:
        for number in handled_signals(with_ctrl_c):
            stand_in = StandIn.__new__(StandIn)
            stand_in.number, stand_in.handler, stand_in.notes = number, handler_of(number), notes
            replaced.append(stand_in)
            replace_at_once(number, stand_in)
    except BaseException:
        restore_handlers(replaced)
        raise
    return replaced


cdef int restore_handlers(list replaced) except -1:
    cdef StandIn stand_in
    try:
        while replaced:
            stand_in = replaced[len(replaced) - 1]
            if handler_of(stand_in.number) is stand_in:
                replace_at_once(stand_in.number, stand_in.handler)
            replaced.pop()
    except BaseException:  # `signal` runs the handlers that are due, and one has raised
        restore_handlers(replaced)
        raise
    return 0


cdef int run_noted(dict notes) except -1:
    if notes:
        number = next(iter(notes))
        handler, frame = notes.pop(number)
        try:
            handler(number, frame)
        finally:
            run_noted(notes)
    return 0


cdef int defer() except -1:
    """Call this before taking anything: handlers that are due run here."""
    global depth, stand_ins
    if is_main():
        if stand_ins is None:
            stand_ins = replace_handlers(noted, False)
        depth += 1
    return 0


cdef void defer_compiled() noexcept:
    """A cheaper `defer`, for code that runs no bytecode except in its waits, which ask `may_run_python`."""
    global depth
    depth += is_main()


cdef int resume() except -1:
    """Call this after releasing everything: the handlers that were put off run here."""
    global depth, stand_ins
    if not is_main():
        return 0
    depth -= 1
    if not depth and stand_ins is not None:
        replaced, stand_ins = stand_ins, None
        try:
            restore_handlers(replaced)
        finally:
            run_noted(noted)
    return 0


cdef bint may_run_python() except -1:
    """Whether bytecode can run now without starting a handler that must be put off."""
    return not depth or stand_ins is not None or not is_main() or not handled_signals(False)


cdef int run_anyway(Step step, void *argument) except -1:
    """Call `step` and the handlers, even if those are put off: a wait that may never end must be interruptible."""
    global depth, stand_ins, overdue_calls
    if not depth or not is_main():
        step(argument)
        return 0
    cdef int outer_depth = depth
    cdef list outer_stand_ins = stand_ins
    depth, stand_ins = 0, None
    overdue_calls += 1
    try:
        run_noted(noted)
        step(argument)
    finally:
        overdue_calls -= 1
        depth, stand_ins = outer_depth, outer_stand_ins
    return 0


cdef int overdue() noexcept:
    """Not zero in a handler that runs although the call which it interrupts holds something."""
    return overdue_calls if overdue_calls and is_main() else 0


@cython.final
cdef class Deferral:
    """From its construction to the end of its `with`, signals are only noted. Then their handlers run."""

    cdef list replaced
    cdef readonly dict caught  # as `noted`

    def __cinit__(self):
        self.caught = {}
        try:
            self.replaced = replace_handlers(self.caught, True) if is_main() else None
        except BaseException:
            run_noted(self.caught)
            raise

    def __enter__(self):
        return self

    def __exit__(self, *details):
        try:
            restore_handlers(self.replaced)
        finally:
            run_noted(self.caught)


def _adopt_forking_thread():
    global main_thread, depth, stand_ins, overdue_calls
    noted.clear()
    if not is_main():
        main_thread = PyThread_get_thread_ident()
        depth = overdue_calls = 0
        replaced, stand_ins = stand_ins, None
        restore_handlers(replaced)


os.register_at_fork(after_in_child=_adopt_forking_thread)
