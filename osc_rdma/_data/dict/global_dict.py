"""`GlobalDict`: a mapping that is spread over ranks by the hashes of its keys."""

from __future__ import annotations

import numbers
from collections.abc import ItemsView, Iterator, Mapping, MutableMapping, ValuesView
from typing import Any, NoReturn

import numpy as np
from mpi4py import MPI
from numpy.typing import ArrayLike, DTypeLike, NDArray

from osc_rdma._core.collective import collective_call, require_equal
from osc_rdma._core.sync.fence import Fences
from osc_rdma._data.array import operators
from osc_rdma._data.dict import many_keys
from osc_rdma._data.dict.dict_keys import Keys
from osc_rdma._data.dict.single_keys import Entries
from osc_rdma._data.dict.spread import Spread
from osc_rdma._data.scoped import Scoped
from osc_rdma._system.package_lock import locked_methods
from osc_rdma._team.agreement import agree, gather_values


@locked_methods
class GlobalDict(Entries, Scoped, MutableMapping[Any, Any]):
    """A dict that is spread over the ranks of a communicator. Each of them can read and write all of it.

    Making one is collective. Each access to a key is atomic, and complete when it returns. Keys are numbers, strings,
    bytes or tuples of those; with `key_dtype`, only such as that can hold. Values are copies of any picklable objects,
    or else numbers of `value_dtype`.
    """

    __module__ = "osc_rdma"

    def __init__(
        self,
        comm: MPI.Intracomm = MPI.COMM_WORLD,
        key_dtype: DTypeLike | None = None,
        value_dtype: DTypeLike | None = None,
    ) -> None:
        def describe() -> tuple[np.dtype[Any] | None, np.dtype[Any] | None]:
            return (
                _checked_dtype(key_dtype, "iufSU", "key_dtype must be one of integers, floats, bytes or strings"),
                _checked_dtype(value_dtype, "biufc", "value_dtype must be one of numbers"),
            )

        with collective_call(comm):
            keys, values = dtypes = agree(comm, describe)
            require_equal("key_dtype and value_dtype", gather_values(comm, dtypes))
            spread = self._spread = Spread(self, comm, "dict")
            super().__init__(spread.shards, Keys(spread.seeds, keys), values)
            self._fences, self._domain, self._popped_from = Fences(spread.domain), spread.domain, comm.rank

    @property
    def key_dtype(self) -> np.dtype[Any] | None:
        return self._keys.dtype

    @property
    def value_dtype(self) -> np.dtype[Any] | None:
        return self._dtype

    def accumulate(self, keys: Any, values: ArrayLike, op: np.ufunc | MPI.Op = np.add) -> None:
        """`self[key] = op(self[key], value)` for each key of an array or a list.

        A new key takes its first value; or with `np.subtract`, the negative of that.
        """
        dtype = self._numbers("accumulate")
        if op == MPI.NO_OP:
            raise TypeError("NO_OP accumulates nothing: use `take`")
        negates, op = op is np.subtract, operators.as_addition(op, dtype)
        operator, (flat, shape) = operators.operator_of(op, dtype), _flattened(keys, self.key_dtype)
        operators.check_operands(values, dtype, op)
        operands = np.asarray(values).astype(dtype, copy=False)
        operands = np.broadcast_to(-operands if negates else operands, shape).reshape(-1)
        many_keys.accumulate(self, flat, operands, operator)
        if operators.misses_nans(op, dtype) and len(nans := np.flatnonzero(np.isnan(operands))):
            self.accumulate([flat[place] for place in nans], operands[nans], MPI.REPLACE)

    def take(self, keys: Any, default: Any = None) -> Any:
        """An array of the values of an array or a list of keys. Without `default`, a missing key is a `KeyError`."""
        dtype, (flat, shape) = self._numbers("take"), _flattened(keys, None)
        defaults = None if default is None else np.broadcast_to(np.asarray(default, dtype), shape)
        values, found = np.zeros(len(flat), dtype), np.zeros(len(flat), bool)
        firsts = many_keys.take(self, flat, values, found)
        values, found = values[firsts].reshape(shape), found[firsts].reshape(shape)
        if defaults is not None:
            np.copyto(values, defaults, where=~found)
        elif not found.all():
            raise KeyError(flat[int(found.argmin())])
        return values[()]

    def update(self, other: Any = (), /, **named: Any) -> None:
        """As a dict's, in one batch for each owner."""
        self._domain.require_open()
        if isinstance(other, Mapping):
            other = other.items()
        elif hasattr(other, "keys"):
            other = [(key, other[key]) for key in other.keys()]
        many_keys.update(self, (item for items in (other, named.items()) for item in items))

    def popitem(self) -> tuple[Any, Any]:
        """Remove and return some item, which only one rank gets."""
        for _ in range(self._domain.size):
            if items := self._take_oldest(self._popped_from, 0):
                return items[0]
            self._popped_from = (self._popped_from + 1) % self._domain.size
        raise KeyError("popitem(): the dict is empty")

    def clear(self) -> None:
        self._shards.clear()

    def items(self) -> ItemsView[Any, Any]:
        return _Items(self)

    def values(self) -> ValuesView[Any]:
        return _Values(self)

    def local_items(self) -> list[tuple[Any, Any]]:
        """The items that this rank holds. Each item is held by one rank."""
        return self._list(self._domain.rank, True)

    def sync(self) -> None:
        """Collective: a barrier, after which every rank sees all earlier writes."""
        self._domain.require_open()
        self._domain.team.poll()
        self._fences.cross()

    def free(self) -> None:
        """Collective: end the dict, unless it has ended."""
        self._spread.free()

    def __len__(self) -> int:
        return sum(self._shards.counts(range(self._domain.size)))

    def __iter__(self) -> Iterator[Any]:
        return self._walk(False)

    def __repr__(self) -> str:
        state = "freed" if self._domain.is_freed else f"on rank {self._domain.rank} of {self._domain.size}"
        return f"<GlobalDict key_dtype={self.key_dtype} value_dtype={self.value_dtype}, {state}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a GlobalDict cannot be pickled or copied; `dict(d.items())` has its items")

    def _walk(self, with_values: bool) -> Iterator[Any]:
        for rank in range(self._domain.size):
            yield from self._list(rank, with_values)

    def _numbers(self, call: str) -> np.dtype[Any]:
        if self._dtype is None:
            raise TypeError(f"{call} is for numbers: make the dict with a value_dtype")
        return self._dtype


class _Items(ItemsView[Any, Any]):
    """It reads whole shards, so no key can go between its listing and its look-up."""

    _mapping: GlobalDict

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return self._mapping._walk(True)


class _Values(ValuesView[Any]):
    _mapping: GlobalDict

    def __iter__(self) -> Iterator[Any]:
        return (value for _, value in self._mapping.items())

    def __contains__(self, value: object) -> bool:
        return value in iter(self)


def _checked_dtype(given: DTypeLike | None, kinds: str, rule: str) -> np.dtype[Any] | None:
    dtype = None if given is None else np.dtype(given)
    if dtype is None or dtype.kind == "O":
        return None
    if dtype.kind not in kinds:
        raise TypeError(f"{rule}, not {dtype}")
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def _flattened(keys: Any, dtype: np.dtype[Any] | None) -> tuple[list[Any] | NDArray[Any], tuple[int, ...]]:
    """As many_keys.pyx takes them, and their shape. A tuple is one key.

    Integers stay an array if the least and the greatest can tell whether all fit `dtype`.
    """
    if isinstance(keys, (str, bytes, tuple, numbers.Number)):
        return [keys], ()
    if not hasattr(keys, "__array__"):
        return (listed := keys if type(keys) is list else list(keys)), (len(listed),)
    array = np.asanyarray(keys)
    if array.dtype.kind in "mM" or np.ma.is_masked(array):
        raise TypeError("times and masked elements cannot be keys")
    flat = np.asarray(array).reshape(-1)
    if flat.dtype.kind in "biu" and (dtype is None or dtype.kind in "iu"):
        return np.require(flat, np.uint64 if flat.dtype.kind == "u" else np.int64, ("C", "A")), array.shape
    return flat.tolist(), array.shape
