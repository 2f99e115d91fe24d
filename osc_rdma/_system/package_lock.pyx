"""The package lock: on free-threaded Python, it is for this package what the GIL is elsewhere.

It guards the package's Python objects and what they hold: epochs, tables of targets, the type cache, requests. Every
way into the package takes it: public functions and methods, our threads, and callbacks of MPI and NumPy. Wherever the
package says that a thread has the GIL, read that it has this lock.

It is a critical section of CPython's. So, like the GIL, it is let go whenever its thread blocks or enters `nogil`, and
it can't deadlock. Where Python has a GIL, all of this does nothing.
"""

import functools
import os
import types

cimport cython

package_lock = object()


def locked(function):
    """The function, made to hold the lock."""

    @cython.binding(True)
    def with_lock(*args, **kwargs):
        with cython.critical_section(package_lock):
            return function(*args, **kwargs)

    return functools.update_wrapper(with_lock, function) if FREE_THREADED else function


def locked_methods(cls):
    """Make the class's own methods and properties hold the lock."""
    for name, member in list(vars(cls).items()) if FREE_THREADED else ():
        if isinstance(member, types.FunctionType):
            setattr(cls, name, locked(member))
        elif isinstance(member, classmethod):
            setattr(cls, name, classmethod(locked(member.__func__)))
        elif isinstance(member, property):
            setattr(cls, name, property(locked(member.fget), member.fset and locked(member.fset), doc=member.__doc__))
    return cls


def unlocked(function):
    """A callback of the program's, made to run without the lock: it may compute for long, or spin."""

    def without_lock(*args):
        with cython.critical_section(object()):
            with nogil:  # this lets go of all critical sections, and takes back only the innermost
                pass
            return function(*args)

    return without_lock if FREE_THREADED else function


def _replace_in_child():
    """A thread that the fork has left behind may have just been handed the lock."""
    global package_lock
    package_lock = object()


os.register_at_fork(after_in_child=_replace_in_child)
