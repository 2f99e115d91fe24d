"""`Win`, the drop-in subclass of `MPI.Win`. Its operations and synchronisation calls are added by methods.pyx."""

from __future__ import annotations

import contextlib
import copyreg
import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, cast

import mpi4py
from mpi4py import MPI

from osc_rdma._core import connect
from osc_rdma._system import roll_call
from osc_rdma._system.errors import Error
from osc_rdma._system.native import NativeWin
from osc_rdma._system.numba_types import numba_type
from osc_rdma._system.package_lock import locked_methods
from osc_rdma._window import creation, handles, hints, methods
from osc_rdma._window.arguments import c_int
from osc_rdma._window.epochs import Epochs
from osc_rdma._window.requests import request

if TYPE_CHECKING:
    from mpi4py.typing import Bottom, Buffer, BufSpec, TargetSpec
    from typing_extensions import Self

_Method = TypeVar("_Method", bound=Callable[..., Any])
_PREDEFINED_KEYS = MPI.WIN_BASE, MPI.WIN_SIZE, MPI.WIN_DISP_UNIT, MPI.WIN_CREATE_FLAVOR, MPI.WIN_MODEL
_YES, _PRESUMABLY = roll_call.Answer.YES, roll_call.Answer.PRESUMABLY


class _Kind(type):
    """Once a subclass of `Win` stands in for `MPI.Win`, all other windows must still be its instances."""

    def __instancecheck__(cls, instance: object) -> bool:
        return type.__instancecheck__(NativeWin if cls is MPI.Win else cls, instance)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return type.__subclasscheck__(NativeWin if cls is MPI.Win else cls, subclass)


def _method(body: _Method) -> _Method:
    """Run `body` on a live window of ours, with its error handler. A native window gets the native method."""

    @functools.wraps(body)
    def method(self: Win, /, *args: Any, **kwargs: Any) -> Any:
        core = getattr(self, "_core", None)
        if core is None or core.domain.closed:
            return Win._elsewhere(self, body.__name__, kwargs, args)
        try:
            return body(self, *args, **kwargs)
        except MPI.Exception as error:
            self._failed(body.__name__, error)

    return cast(_Method, method)


def _forwarded(name: str) -> Any:
    """A method that the native stand-in answers."""

    @functools.wraps(getattr(NativeWin, name))
    def method(self: Win, *args: Any, **kwargs: Any) -> Any:
        core = getattr(self, "_core", None)
        if core is None or core.domain.closed:
            return Win._elsewhere(self, name, kwargs, args)
        return getattr(handles.stand_in(core), name)(*args, **kwargs)

    return method


def _adopt(cls: type[Win], native: MPI.Win) -> MPI.Win:
    """Like mpi4py, this runs no constructor of a subclass."""
    return Win.__new__(cls, native) if not native or handles.window_of(native) else native


def _null() -> MPI.Win:
    return MPI.WIN_NULL


if TYPE_CHECKING:

    class _Base(MPI.Win):
        def Put_notify(
            self, origin: BufSpec, target_rank: int, target: TargetSpec | None = None, notification_idx: int = 0
        ) -> None: ...
        def Get_notify(
            self, origin: BufSpec, target_rank: int, target: TargetSpec | None = None, notification_idx: int = 0
        ) -> None: ...
        def Get_notify_value(self, notification_idx: int = 0) -> int: ...
        def Reset_notify_value(self, notification_idx: int = 0) -> int: ...
        def Wait_notify(self, notification_idx: int = 0, value: int = 1, stream: object = None) -> int: ...

else:
    _Base = NativeWin


@locked_methods
class Win(_Base, metaclass=_Kind):
    """Remote memory access context, with the interface of `mpi4py.MPI.Win`."""

    __slots__ = ("_core",)
    __module__ = "osc_rdma"
    _numba_type_ = numba_type("osc_rdma._numba.windows")
    _peers_may_be_native = False  # a program that names this class does so on all ranks
    _core: Epochs  # None in a null window, and in one that wraps a native window

    def __new__(cls, win: MPI.Win | None = None, *args: Any, **kwargs: Any) -> Self:
        core = getattr(win, "_core", None) or (handles.window_of(win) if win is not None else None)
        self = super().__new__(cls, None if core else win, *args, **kwargs)
        self._core = core  # type: ignore[assignment]
        return self

    @classmethod
    def _create(cls, call: str, flavor: int, memory: Any, unit: int, info: MPI.Info, comm: MPI.Intracomm) -> Self:
        asks = hints.asks_for_native(info)
        if (asks or cls._peers_may_be_native) and isinstance(comm, MPI.Intracomm) and comm:
            # A rank that asks tells the others, by failing, only if none of them can be making a native window.
            if roll_call.are_installed(comm) < (_YES if asks else _PRESUMABLY):
                return cls._create_native(call, memory, unit, info, comm)
        self = super().__new__(cls)
        try:
            self._core = creation.create(flavor, memory, unit, info, comm)
        except MPI.Exception as error:
            if asks or str(error).endswith(hints.ASKS_FOR_NATIVE):
                return cls._create_native(call, memory, unit, info, comm)
            if isinstance(error, Error):
                error.call = f"{call} on rank {comm.rank}" if comm else call
            if comm:
                handles.call_errhandler(comm, error)
            raise
        return self

    @classmethod
    def _create_native(cls, call: str, memory: Any, unit: int, info: MPI.Info, comm: MPI.Intracomm) -> Self:
        create: Callable[..., Self] = getattr(super(), call)
        return create(info, comm) if call == "Create_dynamic" else create(memory, unit, info, comm)

    @classmethod
    def Create(
        cls,
        memory: Buffer | Bottom | None,
        disp_unit: int = 1,
        info: MPI.Info = MPI.INFO_NULL,
        comm: MPI.Intracomm = MPI.COMM_SELF,
    ) -> Self:
        """Collective: make a window over a buffer of each rank."""
        return cls._create("Create", MPI.WIN_FLAVOR_CREATE, memory, disp_unit, info, comm)

    @classmethod
    def Allocate(
        cls, size: int, disp_unit: int = 1, info: MPI.Info = MPI.INFO_NULL, comm: MPI.Intracomm = MPI.COMM_SELF
    ) -> Self:
        """Collective: make a window over new, zeroed memory."""
        return cls._create("Allocate", MPI.WIN_FLAVOR_ALLOCATE, size, disp_unit, info, comm)

    @classmethod
    def Allocate_shared(
        cls, size: int, disp_unit: int = 1, info: MPI.Info = MPI.INFO_NULL, comm: MPI.Intracomm = MPI.COMM_SELF
    ) -> Self:
        """Collective: make a window over new, zeroed memory that all ranks can load and store."""
        return cls._create("Allocate_shared", MPI.WIN_FLAVOR_SHARED, size, disp_unit, info, comm)

    @classmethod
    def Create_dynamic(cls, info: MPI.Info = MPI.INFO_NULL, comm: MPI.Intracomm = MPI.COMM_SELF) -> Self:
        """Collective: make a window whose memory is attached later."""
        return cls._create("Create_dynamic", MPI.WIN_FLAVOR_DYNAMIC, 0, 1, info, comm)

    @_method
    def Free(self) -> None:
        """Collective: end the window. Views of its memory stay valid."""
        window = self._core
        window.domain.agree_to_close(window.check_free)
        handles.free_stand_in(window)
        window.discard()

    def free(self) -> None:
        """Call `Free`, unless the window is null or MPI has ended."""
        if self and not MPI.Is_finalized():
            self.Free()

    @_method
    def Shared_query(self, rank: int) -> tuple[MPI.buffer, int]:
        """A rank's memory and displacement unit. The buffer is empty if that memory is not mapped here."""
        view, unit = connect.view_of(self._core.domain, c_int(rank))
        self._note("shared")
        return MPI.buffer.frombuffer(view), unit

    def _export(self) -> MPI.buffer:
        """For the buffer protocol."""
        with contextlib.suppress(AttributeError, ImportError):
            _ = self._numba_type_  # which registers it: or else Numba takes a window in a tuple for a buffer
        if self._core is None and self:
            return NativeWin(self).tomemory()
        memory = Win.tomemory(self)
        self._core.exported = memory
        return memory

    @_method
    def tomemory(self) -> MPI.buffer:
        """This rank's memory."""
        if self._core.domain.memory.on_device:
            raise BufferError("the window's memory is on a device, which the processor must not touch")
        memory = MPI.buffer.frombuffer(self._core.domain.memory.view)
        self._note("viewed", memory)
        return memory

    def _note(self, *step: object) -> None:
        if (observer := self._core.domain.observer) is not None:
            observer.note(*step)

    if sys.version_info >= (3, 12):

        def __buffer__(self, flags: int, /) -> memoryview:
            return memoryview(self._export())

    @_method
    def Set_num_notify(self, num_notifications: int) -> None:
        """Collective: give this rank that many notification counters, all zero."""
        self._core.replace_counters(num_notifications)

    @_method
    def stats(self) -> dict[str, dict[str, int]]:
        """For each transport, the `operations` and `bytes` that this rank has sent through it, and its `waits`."""
        return connect.statistics(self._core.domain)

    @_method
    def Set_info(self, info: MPI.Info) -> None:
        """Change those hints that can change after creation."""
        self._core.set_hints(self._core.hints.changed_by(info))

    @_method
    def Get_info(self) -> MPI.Info:
        """The hints in effect."""
        return MPI.Info.Create(self._core.hints.in_effect(self._core.domain))

    @_method
    def Get_group(self) -> MPI.Group:
        """The ranks of the window."""
        return self._core.domain.team.comm.Get_group()

    @_method
    def Get_attr(self, keyval: int) -> Any:
        """The value of an attribute, or None."""
        domain, keyval = self._core.domain, c_int(keyval)
        if keyval == MPI.WIN_BASE:
            self._note("viewed", None)
        if keyval in _PREDEFINED_KEYS:
            memory, spec = domain.memory.view, domain.spec
            values = memory.address, memory.size, spec.unit, spec.flavor, MPI.WIN_UNIFIED
            return values[_PREDEFINED_KEYS.index(keyval)]
        return self._holder(keyval).Get_attr(keyval)

    @_method
    def Set_attr(self, keyval: int, attrval: Any) -> None:
        """Store an attribute."""
        self._holder(c_int(keyval)).Set_attr(keyval, attrval)

    @_method
    def Delete_attr(self, keyval: int) -> None:
        """Delete an attribute."""
        self._holder(c_int(keyval)).Delete_attr(keyval)

    def _holder(self, keyval: int) -> MPI.Win:
        if keyval == MPI.KEYVAL_INVALID or keyval in _PREDEFINED_KEYS:
            raise Error(MPI.ERR_KEYVAL, f"the key {keyval} is invalid or predefined")
        return handles.stand_in(self._core)

    def Get_name(self) -> str:
        """The window's name."""
        if getattr(self, "_core", None) is None:
            return NativeWin.Get_name(self) if self else "MPI_WIN_NULL"
        return "MPI_WIN_NULL" if self._core.domain.closed else self._core.name

    @_method
    def Set_name(self, name: str) -> None:
        """Name the window."""
        if not isinstance(name, (str, bytes)):
            raise TypeError(f"expected str, {type(name).__name__} found")
        encoded = name.encode() if isinstance(name, str) else name
        if b"\0" in encoded:
            raise ValueError("embedded null byte")
        # The limit is in bytes, and may fall inside a character.
        self._core.name = encoded[: MPI.MAX_OBJECT_NAME - 1].decode(errors="ignore")

    @classmethod
    def Create_keyval(
        cls,
        copy_fn: Callable[[MPI.Win, int, Any], Any] | None = None,
        delete_fn: Callable[[MPI.Win, int, Any], None] | None = None,
        nopython: bool = False,
    ) -> int:
        """Make an attribute key."""
        return NativeWin.Create_keyval(copy_fn, _adopting(delete_fn) if callable(delete_fn) else delete_fn, nopython)

    @classmethod
    def Create_errhandler(cls, errhandler_fn: Callable[[MPI.Win, int], None]) -> MPI.Errhandler:
        """Make an error handler."""
        return NativeWin.Create_errhandler(_adopting(errhandler_fn) if callable(errhandler_fn) else errhandler_fn)

    @classmethod
    def fromhandle(cls, handle: int) -> MPI.Win:
        """The window that has this handle."""
        return _adopt(cls, NativeWin.fromhandle(handle))

    @classmethod
    def f2py(cls, arg: int) -> MPI.Win:
        """The window that has this Fortran handle."""
        return _adopt(cls, NativeWin.f2py(arg))

    @classmethod
    def fromint(cls, arg: int, /) -> MPI.Win:
        """The window that has this integer handle."""
        return _adopt(cls, NativeWin.fromint(arg))

    def tohandle(self) -> int:
        """The handle, which only Python can use."""
        return _handed_out(self).handle

    def py2f(self) -> int:
        """The Fortran handle."""
        return _handed_out(self).py2f()

    def toint(self) -> int:
        """The integer handle."""
        return _handed_out(self).toint()

    if not TYPE_CHECKING:
        Get_errhandler, Set_errhandler = _forwarded("Get_errhandler"), _forwarded("Set_errhandler")
        Call_errhandler = _forwarded("Call_errhandler")

        handle = property(lambda self: _handed_out(self).handle, doc="The handle, which only Python can use.")
        info = property(lambda self: self.Get_info(), lambda self, info: self.Set_info(info), doc="The hints.")
        name = property(lambda self: self.Get_name(), lambda self, name: self.Set_name(name), doc="The name.")
        group = property(lambda self: self.Get_group(), doc="The ranks.")
        group_size = property(lambda self: _of_group(self, MPI.Group.Get_size), doc="The number of ranks.")
        group_rank = property(lambda self: _of_group(self, MPI.Group.Get_rank), doc="This process's rank.")
        flavor = property(lambda self: self.Get_attr(MPI.WIN_CREATE_FLAVOR), doc="How the window was made.")
        model = property(lambda self: self.Get_attr(MPI.WIN_MODEL), doc="The memory model.")
        attrs = property(
            lambda self: tuple(map(self.Get_attr, (MPI.WIN_BASE, MPI.WIN_SIZE, MPI.WIN_DISP_UNIT))),
            doc="The base address, size and displacement unit.",
        )

    def __bool__(self) -> bool:
        return NativeWin.__bool__(self) if self._core is None else not self._core.domain.is_freed

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, NativeWin):
            return NotImplemented
        return _identity(self) == _identity(other)

    def __ne__(self, other: object) -> bool:
        return not self == other if isinstance(other, NativeWin) else NotImplemented

    def __reduce__(self) -> tuple[Any, ...]:
        if self:
            raise ValueError(f"cannot serialize '{type(self).__module__}.{type(self).__name__}' instance")
        return (_null, ()) if self is MPI.WIN_NULL else (copyreg.__newobj__, (type(self),))  # type: ignore[attr-defined]

    def _elsewhere(self, call: str, kwargs: dict[str, Any], args: tuple[Any, ...] = ()) -> Any:
        """A call on anything but a live window of ours."""
        core = getattr(self, "_core", None)
        if core is None and self and hasattr(NativeWin, call):
            return getattr(NativeWin, call)(self, *args, **kwargs)
        cause = core.domain.closed if core else "this is a native window" if self else "the window is null"
        raise Error(MPI.ERR_WIN, f"{call}: {cause}")

    def _failed(self, call: str, error: MPI.Exception) -> NoReturn:
        """Say which call failed, and run the window's error handler."""
        window = self._core
        if not window.domain.closed:
            if isinstance(error, Error):
                error.call = f"{call} from rank {window.domain.rank}"
            if window.stand_in is not None or mpi4py.rc.errors != "exception":
                handles.call_errhandler(handles.stand_in(window), error)
        raise error


def _adopting(callback: Callable[..., None]) -> Callable[..., None]:
    return lambda native, *rest: callback(_adopt(Win if MPI.Win is NativeWin else cast(Any, MPI.Win), native), *rest)


def is_ours(thing: object) -> bool:
    """Whether it is a live window that the MPI library doesn't know."""
    return isinstance(thing, NativeWin) and getattr(thing, "_core", None) is not None and bool(thing)


def _handed_out(win: Win) -> MPI.Win:
    """The native window whose handle the program gets."""
    if not is_ours(win):
        return NativeWin(win)
    handles.warn_of_handle(stacklevel=3)
    return handles.stand_in(win._core)


def _identity(win: MPI.Win) -> object:
    core = getattr(win, "_core", None) or handles.window_of(win)
    return core if core and win else NativeWin(win).handle


def _of_group(win: MPI.Win, ask: Callable[[MPI.Group], int]) -> int:
    group = win.Get_group()
    try:
        return ask(group)
    finally:
        group.Free()


methods.install(Win)
request.wrap_waitall()
