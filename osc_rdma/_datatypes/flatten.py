"""Turn any MPI datatype into a `Layout`, by decoding its constructors."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from osc_rdma._datatypes import elements, recipes, runs
from osc_rdma._datatypes.layout import Layout
from osc_rdma._datatypes.signature import Signature
from osc_rdma._system.errors import Error

_F90_KINDS = {"F90_INTEGER": "i", "F90_REAL": "f", "F90_COMPLEX": "c"}
_BYTES = Signature.of(elements.sized_type("u", 1)).types
_known = recipes.Known()


class _Flat(NamedTuple):
    runs: runs.Runs
    signature: Signature
    elements: frozenset[elements.Element]


@functools.cache
def keyval() -> int:
    """Layouts are cached in this attribute, never by handle: MPI reuses the handle of a freed datatype."""
    return MPI.Datatype.Create_keyval()


@functools.cache
def bfloat16() -> Layout:
    """Few MPIs have a datatype for it."""
    return Layout.of_runs(runs.block(2), 2, (elements.BFLOAT16, 0), Signature.of(elements.BFLOAT16))


def flatten(datatype: MPI.Datatype, comm: MPI.Comm) -> Layout:
    """`comm` is any communicator that returns its errors: a program that uses only sessions has no predefined one."""
    if not datatype:
        raise Error(MPI.ERR_TYPE, "the datatype is null")
    predefined = datatype.is_predefined
    if not predefined:
        try:
            datatype.Pack_size(0, comm)
        except MPI.Exception:
            raise Error(MPI.ERR_TYPE, "the datatype is not committed") from None
    recipe = recipes.recipe_of(datatype)
    layout = _known.layouts.get(recipe)
    if layout is None:
        flat = _flatten(datatype)
        element = next(iter(flat.elements)) if len(flat.elements) == 1 else elements.MIXED
        layout = Layout.of_runs(np.ascontiguousarray(flat.runs), datatype.extent, element, flat.signature)
        _known.add(recipe, layout, len(flat.runs))
    if not predefined:
        datatype.Set_attr(keyval(), layout)
    return layout


def signatures_match(sent: Layout, sent_bytes: int, received: Layout, received_bytes: int) -> bool:
    """Bytes match anything. When the receiving side is longer, only the sets of basic types are compared."""
    first: Signature = sent.signature
    second: Signature = received.signature
    if _BYTES in (first.types, second.types):
        return True
    if sent_bytes < received_bytes:
        return first.types <= second.types
    return first.times(sent_bytes // sent.size) == second.times(received_bytes // received.size)


def _flatten(datatype: MPI.Datatype) -> _Flat:
    if datatype.is_named:
        return _named(datatype.handle)
    old, combiner, arguments = datatype.decode()
    if combiner == "VALUE_INDEX":
        return _pair(datatype, arguments["value"], arguments["index"])
    if combiner in _F90_KINDS:
        return _basic(datatype, _f90_type(_F90_KINDS[combiner], datatype.size, arguments))
    parts: list[MPI.Datatype] = arguments.get("datatypes", [old])
    try:
        if combiner == "STRUCT":
            return _struct(parts, arguments["blocklengths"], arguments["displacements"])
        if not datatype.size:
            return _Flat(runs.NO_RUNS, Signature(), frozenset())
        inner = _flatten(old)
        arranged = _arrange(combiner, arguments, inner.runs, old.extent)
        return _Flat(runs.merged(arranged), inner.signature.times(datatype.size // old.size), inner.elements)
    finally:
        for part in parts:
            if not part.is_predefined:
                part.Free()


@functools.cache
def _named(handle: int) -> _Flat:
    datatype = MPI.Datatype.fromhandle(handle)
    members = elements.pair_members(datatype)
    return _pair(datatype, *members) if members else _basic(datatype, elements.named_type(datatype))


def _basic(datatype: MPI.Datatype, number: int) -> _Flat:
    return _Flat(runs.block(datatype.size), Signature.of(number), frozenset([(number, 0)]))


def _f90_type(kind: str, size: int, arguments: dict[str, Any]) -> int:
    """A real of 16 bytes is C's long double if that is precise enough, and otherwise quadruple precision."""
    if size == {"f": 16, "c": 32}.get(kind) and arguments["p"] <= np.finfo(np.longdouble).precision:
        kind = "long" if kind == "f" else "clong"
    return elements.sized_type(kind, size)


def _pair(datatype: MPI.Datatype, value: MPI.Datatype, index: MPI.Datatype) -> _Flat:
    first, second = elements.named_type(value), elements.named_type(index)
    members = [runs.block(value.size), runs.block(index.size, -(-value.size // index.size) * index.size)]
    signature = Signature.of(first).then(Signature.of(second))
    return _Flat(runs.merged(np.concatenate(members)), signature, frozenset([(first, second)]))


def _struct(parts: Sequence[MPI.Datatype], counts: Sequence[int], offsets: Sequence[int]) -> _Flat:
    pieces, signature, kinds = [runs.NO_RUNS], Signature(), frozenset[elements.Element]()
    flats: dict[int, _Flat] = {}
    for part, count, offset in zip(parts, counts, offsets, strict=True):
        if count and part.size:
            flat = flats[part.handle] = flats.get(part.handle) or _flatten(part)
            pieces.append(runs.placed(runs.repeated(flat.runs, count, part.extent), offset))
            signature, kinds = signature.then(flat.signature.times(count)), kinds | flat.elements
    return _Flat(runs.merged(np.concatenate(pieces)), signature, kinds)


def _arrange(combiner: str, arguments: dict[str, Any], item: runs.Runs, extent: int) -> runs.Runs:
    """The runs of a constructor that places copies of one old type."""
    unit = 1 if combiner.startswith("H") else extent
    if combiner in ("DUP", "RESIZED"):
        return item
    if combiner == "CONTIGUOUS":
        return runs.repeated(item, arguments["count"], extent)
    if combiner in ("VECTOR", "HVECTOR"):
        row = runs.repeated(item, arguments["blocklength"], extent)
        return runs.repeated(row, arguments["count"], arguments["stride"] * unit)
    if combiner in ("INDEXED", "HINDEXED", "INDEXED_BLOCK", "HINDEXED_BLOCK"):
        counts = arguments["blocklength" if combiner.endswith("BLOCK") else "blocklengths"]
        return runs.indexed(item, extent, counts, np.array(arguments["displacements"], np.int64) * unit)
    if combiner not in ("SUBARRAY", "DARRAY"):
        raise Error(MPI.ERR_TYPE, f"datatypes made by {combiner} are not supported")
    sizes, start = arguments["sizes" if combiner == "SUBARRAY" else "gsizes"], 0
    for axis in range(len(sizes))[:: -1 if arguments["order"] == MPI.ORDER_C else 1]:
        if combiner == "SUBARRAY":
            item = runs.repeated(item, arguments["subsizes"][axis], extent)
            start += arguments["starts"][axis] * extent
        else:
            starts, counts = _owned(arguments, axis)
            item = runs.merged(runs.indexed(item, extent, counts, starts * extent))
        extent *= sizes[axis]
    return runs.placed(item, start)


def _owned(darray: dict[str, Any], axis: int) -> tuple[runs.Runs, runs.Runs]:
    """The starts and lengths of the blocks that a rank owns along one axis of a distributed array."""
    size, processes, length = darray["gsizes"][axis], darray["psizes"][axis], darray["dargs"][axis]
    coordinate = darray["rank"] // math.prod(darray["psizes"][axis + 1 :]) % processes
    if darray["distribs"][axis] == MPI.DISTRIBUTE_NONE:
        length = -(-size // processes)
    elif length == MPI.DISTRIBUTE_DFLT_DARG:
        length = 1 if darray["distribs"][axis] == MPI.DISTRIBUTE_CYCLIC else -(-size // processes)
    starts = np.arange(coordinate * length, size, processes * length, dtype=np.int64)
    return starts, np.minimum(length, size - starts)
