"""Put off Python's signal handlers, for steps that ranks must finish together once all of them have begun."""

import _signal
import threading

cimport cython
from posix.signal cimport sigaction, sigaction_t

cdef object get_handler = _signal.getsignal  # `signal` wraps these in enums, which takes thirty times as long
cdef object set_handler = _signal.signal
cdef int SIGNALS = _signal.NSIG


cdef int replace(int number, handler) except -1:
    """Change only Python's side: a library may have its own handler in front, or its own flags."""
    cdef sigaction_t action
    sigaction(number, NULL, &action)
    set_handler(number, handler)  # which first runs the handlers that are due
    sigaction(number, &action, NULL)
    return 0


@cython.final
cdef class Deferral:
    """From its construction to the end of its `with`, signals are only noted. Then their handlers run."""

    cdef dict handlers, caught

    def __cinit__(self):
        self.handlers, self.caught = {}, {}
        if threading.current_thread() is not threading.main_thread():  # no other runs handlers
            return
        try:
            for number in range(1, SIGNALS):
                handler = get_handler(number)
                if callable(handler):
                    replace(number, self.caught.setdefault)
                    self.handlers[number] = handler
        except BaseException:
            self.end()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *details):
        self.end()

    cdef int end(self) except -1:
        raised = None
        for number, handler in self.handlers.items():
            while get_handler(number) is not handler:
                try:
                    replace(number, handler)
                except BaseException as error:  # from a handler that is back in place
                    raised = raised or error
        for number, frame in self.caught.items():
            try:
                self.handlers[number](number, frame)
            except BaseException as error:
                raised = raised or error
        if raised is not None:
            raise raised
        return 0
