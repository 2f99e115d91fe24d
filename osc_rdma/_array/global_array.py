"""`GlobalArray`: NumPy's indexing on rows that are spread over ranks."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, SupportsIndex

import numpy as np
from mpi4py import MPI
from numpy.typing import ArrayLike, DTypeLike, NDArray

from osc_rdma._array import operators
from osc_rdma._array.collective import require_communicator, require_equal
from osc_rdma._array.indexing import Indexer, Selection
from osc_rdma._core.fence import Fences
from osc_rdma._core.locks import Locks, Mutex
from osc_rdma._system.errors import Error
from osc_rdma._system.wait import until
from osc_rdma._team.agreement import agree, gather_values
from osc_rdma._team.collectives import together
from osc_rdma._transports.endpoint import Completion
from osc_rdma._window.creation import create_domain

if TYPE_CHECKING:
    from typing_extensions import Self

_Form = tuple[tuple[int, ...], np.dtype[Any]]  # a shape and a dtype
_SCALARS = int, float, complex, np.generic


class Fetch:
    """What `GlobalArray.take_async` returns."""

    def __init__(self, completion: Completion, result: NDArray[Any]) -> None:
        self._completion, self._result = completion, result

    def wait(self) -> Any:
        """Return the values, once they are here."""
        self._completion.wait()
        return _unwrapped(self._result)


class GlobalArray:
    """An array that is split by rows over the ranks of a communicator, and that each of them can read and write.

    Making one is collective, and it begins as zeros. Each access is complete, at its targets too, when it returns.
    """

    __module__ = "osc_rdma"

    def __init__(
        self,
        shape: SupportsIndex | Sequence[SupportsIndex],
        dtype: DTypeLike = float,
        comm: MPI.Intracomm = MPI.COMM_WORLD,
    ) -> None:
        require_communicator(comm)
        with together(comm):
            forms = gather_values(comm, agree(comm, lambda: _form(shape, dtype)))
            require_equal("the shape and dtype", forms)
            (count, *row_shape), kind = forms[0]
            counts = [count // comm.size + (rank < count % comm.size) for rank in range(comm.size)]
            self._open(counts, tuple(row_shape), kind, comm)

    @classmethod
    def from_local(cls, array: ArrayLike, comm: MPI.Intracomm = MPI.COMM_WORLD) -> Self:
        """Collective: join copies of the ranks' arrays, which may have any number of rows, in the order of rank."""
        require_communicator(comm)
        part = np.empty(0)

        def describe() -> _Form:
            nonlocal part
            part = np.asarray(array)
            return _form(part.shape, part.dtype)

        with together(comm):
            forms = gather_values(comm, agree(comm, describe))
            require_equal("the shape of a row and the dtype", [(shape[1:], dtype) for shape, dtype in forms])
            self = cls.__new__(cls)
            self._open([shape[0] for shape, _ in forms], part.shape[1:], part.dtype, comm)
            self.local[...] = part
            self.sync()
        return self

    def _open(self, counts: list[int], row_shape: tuple[int, ...], dtype: np.dtype[Any], comm: MPI.Intracomm) -> None:
        self._shape, self._dtype, self._rank = (sum(counts), *row_shape), dtype, comm.rank
        self._starts = np.cumsum([0, *counts], dtype=np.int64)
        size = counts[comm.rank] * math.prod(row_shape) * dtype.itemsize
        self._domain = create_domain(MPI.WIN_FLAVOR_ALLOCATE, size, comm)
        self._fences, self._locks = Fences(self._domain), Locks(self._domain)
        self._mutex = Mutex(self._locks)
        memory = memoryview(self._domain.memory.view)
        self._local: NDArray[Any] | None = np.ndarray((counts[comm.rank], *row_shape), dtype, memory)
        self._indexer = Indexer(self._domain, self._starts, self._shape, dtype.itemsize)
        self._row_indexer = Indexer(self._domain, self._starts, self._shape[:1], 1)
        self._thread_lock, self._lock_depth = threading.RLock(), 0

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> int:
        return math.prod(self._shape)

    @property
    def local(self) -> NDArray[Any]:
        """A view of this rank's rows."""
        if self._local is None:
            raise Error(MPI.ERR_WIN, "the array has been freed")
        if not self._domain.closed:
            self._domain.team.poll()
        return self._local

    @property
    def local_slice(self) -> slice:
        """Which rows `local` holds."""
        return slice(*self._starts[self._rank : self._rank + 2].tolist())

    def owner(self, index: Any) -> Any:
        """The rank that holds a row; or an array of ranks, for any other index of rows."""
        _, numbers, _, shape = self._row_indexer.select_blocks(index)
        ranks = np.searchsorted(self._starts, numbers, "right").reshape(shape) - 1
        return ranks if shape else int(ranks)

    def __len__(self) -> int:
        return self._shape[0]

    def __getitem__(self, index: Any) -> Any:
        return _unwrapped(self._read(index, None))

    def __setitem__(self, index: Any, values: ArrayLike) -> None:
        selection = self._indexer.select(index)
        self._write(selection, self._packed(values, selection, True))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a GlobalArray can only be copied; `local` is a view of this rank's rows")
        return np.asarray(self[:], dtype)

    def take_async(self, index: Any) -> Fetch:
        """Begin to read `self[index]`. The method `wait` of the result returns the values."""
        completion = Completion(True, self._domain)
        result = self._read(index, completion)
        completion.push()
        return Fetch(completion, result)

    def accumulate(self, index: Any, values: ArrayLike, op: np.ufunc | MPI.Op = np.add) -> None:
        """Do `op.at(self, index, values)`, each element atomically."""
        if isinstance(op, MPI.Op) and op == MPI.NO_OP:
            raise TypeError("NO_OP is for fetch_op")
        self._combine(self._indexer.select(index), values, op, None)

    def fetch_op(self, index: Any, values: ArrayLike, op: np.ufunc | MPI.Op = np.add) -> Any:
        """Like `accumulate`, and return what each element held just before its own update."""
        selection = self._indexer.select(index)
        result = np.empty(selection.shape, self._dtype)
        self._combine(selection, values, op, result)
        return _unwrapped(result)

    def compare_swap(self, index: Any, expected: ArrayLike, values: ArrayLike) -> Any:
        """Atomically replace each element that has the bits of `expected`. Return what each held before."""
        operator, selection = operators.swap_of(self._dtype), self._indexer.select_blocks(index)
        operators.require_same_kind(expected, self._dtype)
        operators.require_same_kind(values, self._dtype)
        result = np.empty(selection.shape, self._dtype)
        source, compare = self._packed(values, selection, False), self._packed(expected, selection, False)
        self._write(selection, source, result, operator, compare)
        return _unwrapped(result)

    def wait_until(self, index: Any, condition: Callable[[Any], Any], timeout: float | None = None) -> Any:
        """Return `self[index]` once `condition` of it is all true. Raise `TimeoutError` after `timeout` seconds."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout

        def look() -> list[Any]:
            values = self[index]
            if np.all(condition(values)):
                return [values]
            if time.monotonic() >= deadline:
                raise TimeoutError(f"after {timeout} s, the condition is not true of {values}")
            return []

        return (look() or until(look, self._domain.team))[0]

    def sync(self) -> None:
        """Collective: a barrier, after which every rank sees all earlier writes, those to `local` too."""
        self._domain.require_open()
        self._domain.team.poll()
        self._fences.cross()

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Hold the array's one mutex, which is fair and may be nested. It keeps out only those who also take it."""
        self._domain.require_open()
        with self._thread_lock:
            self._lock_depth += 1
            try:
                if self._lock_depth == 1:
                    self._domain.team.poll()
                    self._mutex.acquire()
                yield
            finally:
                self._lock_depth -= 1
                if not self._lock_depth:
                    self._mutex.release()

    def free(self) -> None:
        """Collective: end the array, unless it has ended. Views of `local` stay valid."""
        if self._local is not None and not MPI.Is_finalized():
            self._domain.require_open()
            self._domain.agree_to_close(self._check_free)
            self._domain.close("the array has been freed")
        self._local = None

    def _check_free(self) -> None:
        if self._lock_depth:
            raise Error(MPI.ERR_RMA_SYNC, "an epoch is open: the array's lock is held")
        self._mutex.release()  # after an interrupt
        self._locks.wait_for_releases()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:  # the other ranks may not have failed, and waiting for them would hide the error
            self.free()

    def __repr__(self) -> str:
        own, ranks = self.local_slice, len(self._starts) - 1
        state = "freed" if self._local is None else f"rows {own.start}:{own.stop} on rank {self._rank} of {ranks}"
        return f"<GlobalArray shape={self._shape} dtype={self._dtype}, {state}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a GlobalArray cannot be pickled or copied; `array[:]` fetches its values")

    def _read(self, index: Any, completion: Completion | None) -> NDArray[Any]:
        items, where, length, shape = self._indexer.select(index)
        result = np.empty(shape, self._dtype)
        items.begin(where, length, None, result, completion=completion)
        return result

    def _packed(self, values: Any, selection: Selection, may_repeat: bool) -> NDArray[Any]:
        """The values, broadcast to the selection; or to just one of its blocks, if that is allowed and enough."""
        shape = selection.shape
        if type(values) is np.ndarray:
            fits = values.shape == shape and values.dtype == self._dtype and values.flags.c_contiguous
            if fits and not np.may_share_memory(values, self._local):
                return values
        elif may_repeat and isinstance(values, _SCALARS) and isinstance(selection.where, np.ndarray):
            shape = (selection.length // self._dtype.itemsize,)
        packed = np.empty(shape, self._dtype)
        packed[...] = values
        return packed

    def _combine(self, selection: Selection, values: Any, op: np.ufunc | MPI.Op, result: NDArray[Any] | None) -> None:
        operator = operators.operator_of(op, self._dtype)
        if isinstance(op, MPI.Op) and op == MPI.NO_OP:
            return self._write(selection, None, result, operator)
        operators.require_same_kind(values, self._dtype)
        source = self._packed(values, selection, result is None)
        if (op is np.minimum or op is np.maximum) and operators.is_float(self._dtype) and np.isnan(source).any():
            # The kernels pass over a NaN among the values, where NumPy keeps it. Adding -0.0 changes nothing.
            nans = np.where(np.isnan(source), source, -0.0).astype(self._dtype)
            self._write(selection, source, result, operator)
            return self._write(selection, nans, None, operators.operator_of(np.add, self._dtype))
        self._write(selection, source, result, operator)

    def _write(
        self,
        selection: Selection,
        source: NDArray[Any] | None,
        result: NDArray[Any] | None = None,
        operator: tuple[int, int] | None = None,
        compare: NDArray[Any] | None = None,
    ) -> None:
        items, where, length, _ = selection
        if isinstance(where, np.ndarray) and np.may_share_memory(where, self._local):
            where = where.copy()
        items.begin(where, length, source, result, operator, compare)


def _form(shape: Any, dtype: DTypeLike) -> _Form:
    kind = np.dtype(dtype)
    if kind.hasobject or kind.subdtype or not kind.itemsize:
        raise TypeError(f"a GlobalArray needs elements of a fixed size, without objects or a shape, not {kind}")
    lengths = np.broadcast_to(np.empty((), kind), shape).shape
    if not lengths:
        raise ValueError("a GlobalArray needs at least one axis")
    return lengths, kind


def _unwrapped(result: NDArray[Any]) -> Any:
    return result if result.ndim else result[()]
