"""`Store`. A worker process unpickles it without MPI, so this module imports that only to make or free one."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, SupportsIndex

from osc_rdma._data.libraries import library_like
from osc_rdma._data.scoped import Scoped
from osc_rdma._data.store.batches import Batch, Catalogue
from osc_rdma._system.package_lock import locked_methods

if TYPE_CHECKING:
    from mpi4py import MPI
    from numpy.typing import ArrayLike
    from typing_extensions import Self

    from osc_rdma._data.store.creation import StoreHolder
    from osc_rdma._data.workers.client import Client


@locked_methods
class Store(Scoped):
    """A read-only data set that is spread over ranks. Any of them, and any of their workers, can read any sample.

    A sample is anything that pickles. The items of a tuple or a dict are its fields.
    """

    __module__ = "osc_rdma"
    _catalogue: Catalogue
    _owners: StoreHolder | Client

    def __init__(self) -> None:
        raise TypeError("a Store is made by Store.from_local, Store.from_dataset or Store.from_arrays")

    @classmethod
    def from_local(cls, samples: Iterable[Any], comm: MPI.Intracomm | None = None) -> Self:
        """Collective: join copies of the ranks' samples, in the order of rank. The default is `MPI.COMM_WORLD`."""
        from osc_rdma._data.store import creation, shards

        self = cls.__new__(cls)
        self._catalogue, self._owners = creation.create(lambda: shards.of_samples(samples), comm)
        return self

    @classmethod
    def from_dataset(cls, dataset: Any, comm: MPI.Intracomm | None = None) -> Self:
        """Collective: `store[i]` is `dataset[i]`. All ranks give the same data set, and each loads its share."""
        from osc_rdma._data.store import creation

        return cls.from_local(creation.own_samples(dataset, comm), comm)

    @classmethod
    def from_arrays(cls, fields: Any, comm: MPI.Intracomm | None = None) -> Self:
        """Collective: `from_local`, from a dict or tuple of columns: arrays, lists, or pairs `(values, offsets)`."""
        from osc_rdma._data.store import creation, shards

        self = cls.__new__(cls)
        self._catalogue, self._owners = creation.create(lambda: shards.of_arrays(fields), comm)
        return self

    def __len__(self) -> int:
        return self._catalogue.ids.shape[0]

    def __getitem__(self, index: SupportsIndex) -> Any:
        return Batch(self._catalogue, self._owners, [operator.index(index)], False).apart()[0]

    def __getitems__(self, ids: ArrayLike) -> list[Any]:
        """The samples, read as one batch. PyTorch's `DataLoader` calls this."""
        return Batch(self._catalogue, self._owners, ids, False).apart()

    def take(self, ids: ArrayLike, *, like: Any = None) -> Any:
        """Like one sample, with a pair `(values, offsets)` for each regular field, and a list for each other.

        With `like`, an array of PyTorch or CuPy, the pairs that its library can hold are arrays of that, on its device.
        """
        library = None if like is None else library_like(like)
        pages = getattr(self._owners, "pages", None) if library and library.is_on_gpu else None  # a worker has none
        return Batch(self._catalogue, self._owners, ids, False, library, pages and pages.delivery(library)).wait()

    def take_async(self, ids: ArrayLike) -> Batch:
        """Begin `take(ids)`. The result's `wait()` returns it, and its `test()` says whether that would be at once."""
        return Batch(self._catalogue, self._owners, ids, True)

    def free(self) -> None:
        """Collective: end the store, unless it has ended."""
        self._owners.free()

    def __repr__(self) -> str:
        return f"<Store of {len(self)} samples {self._catalogue.form}>"
