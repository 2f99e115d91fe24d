"""Seeded random programs, and the sequential NumPy model that says what they must produce.

Every rank draws the whole program and applies it to the model, but issues only its own operations.
The outcome is defined because each epoch cuts every rank's memory into blocks with one use each:

- read: any origin gets from it;
- reduce: any origin accumulates into it, all with the same commutative operator;
- ordered: one origin applies any accumulates, which MPI keeps in order;
- private: one origin does anything, with a flush after each step (once only where there is no flush).
"""

import itertools
import random
from dataclasses import dataclass

import numpy as np
from mpi4py import MPI
from numpy.testing import assert_array_equal

from support.operators import BITWISE, LOGICAL, MOVING, ORDERING, combined
from support.windows import EPOCHS, FLAVORS, expose

EPOCHS_PER_PROGRAM, BLOCKS = 4, 6
ACCUMULATES = ("Accumulate", "Get_accumulate", "Fetch_and_op", "Compare_and_swap")
CALLS = {"read": ("Get",), "reduce": ("Accumulate",), "ordered": ACCUMULATES, "private": ("Put", "Put", "Get")}
WITH_REQUEST = {"Put": "Rput", "Get": "Rget", "Accumulate": "Raccumulate", "Get_accumulate": "Rget_accumulate"}


@dataclass
class Block:
    target: int
    first: int
    length: int
    use: str
    origin: int
    operator: str


@dataclass
class Shape:
    """Which elements of an array take part in an operation, and in which order."""

    kind: str
    indices: np.ndarray

    def describe(self, basic):
        """The first element, the count and the datatype, which is new unless it is `basic`."""
        first, count = int(self.indices[0]), len(self.indices)
        if self.kind == "contiguous":
            return first, count, basic
        if self.kind == "strided":
            return first, 1, basic.Create_vector(count, 1, int(self.indices[1]) - first).Commit()
        return 0, 1, basic.Create_indexed_block(1, self.indices.tolist()).Commit()


@dataclass
class Operation:
    call: str
    block: Block
    operator: str
    shapes: tuple[Shape, Shape, Shape]  # of the origin, the result and the target
    offered: np.ndarray
    compare: np.ndarray
    held: np.ndarray  # what the model's target held just before
    with_request: bool


class RandomProgram:
    def __init__(self, seed):
        self.choose, self.values = random.Random(seed), np.random.default_rng(seed)
        self.flavor = FLAVORS[seed % len(FLAVORS)]
        self.dtype = np.dtype(self.choose.choice(["i1", "u2", "i4", "i8", "u8", "f4", "f8"]))
        self.basic = MPI.Datatype.fromcode(self.dtype.char)
        self.length = self.choose.choice([60, 600, 12_000])
        self.is_integer = self.dtype.kind != "f"
        self.commutative = ("SUM", *ORDERING, *(("PROD", *BITWISE, *LOGICAL) if self.is_integer else ()))
        self.pool = self._sample(2 * self.length)

    def run(self, operations):
        """Collective: run about this many operations, over all ranks, and check every result."""
        initial = self._sample(self.length)
        with self.expose(initial) as w:
            model = np.tile(initial, (w.size, 1))
            regions = [w.local]
            for number in range(EPOCHS_PER_PROGRAM):
                kind = self.choose.choice(EPOCHS)
                blocks = [block for target in range(w.size) for block in self._draw_blocks(target, w.size)]
                own = [w.local[b.first : b.first + b.length] for b in blocks if b.target == w.rank]
                regions = self._reattach(w, regions, own)
                self._run_epoch(w, kind, model, blocks, -(-operations // EPOCHS_PER_PROGRAM))
                assert_array_equal(w.settled(), model[w.rank], f"memory after epoch {number} ({kind})")
            self._reattach(w, regions, [w.local])

    def expose(self, initial):
        return expose(self.flavor, initial)

    def place(self, values):
        """An operand with these values. `np.asarray` reads it."""
        return values

    def _sample(self, count):
        if self.is_integer:
            return np.frombuffer(self.values.bytes(count * self.dtype.itemsize), self.dtype)
        return self.values.integers(-8, 9, count).astype(self.dtype)  # sums of these are exact in any order

    def _reattach(self, w, old, new):
        if self.flavor.startswith("dynamic"):
            for region in old:
                w.win.Detach(region)
            for region in new:
                w.win.Attach(region)
            w.comm.Barrier()
        return new

    def _draw_blocks(self, target, size):
        cuts = [0, *sorted(self.choose.sample(range(1, self.length), BLOCKS - 1)), self.length]
        for index, (first, end) in enumerate(itertools.pairwise(cuts)):
            use = self.choose.choice(list(CALLS)) if index else "ordered"  # one block that is never used up
            yield Block(
                target, first, end - first, use, self.choose.randrange(size), self.choose.choice(self.commutative)
            )

    def _draw_shape(self, count, room):
        kind = self.choose.choice(["contiguous", "contiguous", "strided", "scattered"]) if count > 1 else "contiguous"
        if kind == "scattered" and count <= 64:
            return Shape(kind, np.array(self.choose.sample(range(room), count)))
        step = 1 if kind == "contiguous" else self.choose.randint(1, (room - 1) // (count - 1))
        indices = self.choose.randrange(room - step * (count - 1)) + step * np.arange(count)
        return (
            Shape(kind, indices) if kind == "contiguous" else Shape("strided", indices[:: self.choose.choice([1, -1])])
        )

    def _draw_operation(self, block, memory):
        """Draw one operation, and apply it to the model's `memory` of the block."""
        call = self.choose.choice(CALLS[block.use])
        if call == "Compare_and_swap" and not self.is_integer:
            call = "Fetch_and_op"
        operator = block.operator
        if block.use == "ordered":
            operator = self.choose.choice(self.commutative + (MOVING[:1] if call == "Accumulate" else MOVING))
        most = min(block.length, self.choose.choice([1, 4, 16, 64, self.length]))
        count = self.choose.randint(1, most) if call in WITH_REQUEST else 1
        shapes = tuple(self._draw_shape(count, room) for room in (2 * count, 2 * count, block.length))
        offered = self.pool[self.choose.randrange(self.length) :][:count]
        held = memory[shapes[2].indices]
        compare = self.choose.choice([held, offered])
        if call == "Put" or (call == "Compare_and_swap" and compare is held):
            memory[shapes[2].indices] = offered
        elif call not in ("Get", "Compare_and_swap"):
            memory[shapes[2].indices] = combined(operator, held, offered)
        return Operation(call, block, operator, shapes, offered, compare, held, self.choose.random() < 0.2)

    def _run_epoch(self, w, kind, model, blocks, operations):
        passive, issued = kind.startswith("lock"), []
        with w.epoch(kind):
            for _ in range(operations):
                block = self.choose.choice(blocks)
                origin = self.choose.randrange(w.size) if block.use in ("read", "reduce") else block.origin
                operation = self._draw_operation(block, model[block.target, block.first : block.first + block.length])
                if origin == w.rank:
                    issued.append((operation, *self._issue(w, operation, passive)))
                    if block.use == "private" and passive:
                        w.win.Flush(block.target)
                if block.use == "private" and not passive:
                    blocks.remove(block)
            MPI.Request.Waitall([request for *_, request in issued if request is not None])
        for operation, _source, result, _request in issued:
            result = np.asarray(result)
            expected = np.zeros_like(result)
            if operation.call not in ("Put", "Accumulate"):
                expected[operation.shapes[1].indices] = operation.held
            assert np.array_equal(result, expected), f"{kind} epoch: {operation} fetched {result}"

    def _issue(self, w, operation, passive):
        """Start the operation. Returns its source and result arrays, and its request if it has one."""
        source, result = np.zeros((2, 2 * len(operation.offered)), self.dtype)
        source[operation.shapes[0].indices] = operation.offered
        source, result = self.place(source), self.place(result)
        described = [shape.describe(self.basic) for shape in operation.shapes]
        origin, fetched = (
            [array[first:], *rest] for array, (first, *rest) in zip((source, result), described, strict=False)
        )
        rank, op = operation.block.target, getattr(MPI, operation.operator)
        target = (w.at(rank, operation.block.first + described[2][0]), *described[2][1:])
        arguments = {
            "Put": (origin, rank, target),
            "Get": (fetched, rank, target),
            "Accumulate": (origin, rank, target, op),
            "Get_accumulate": (origin, fetched, rank, target, op),
            "Fetch_and_op": (origin, fetched, rank, target[0], op),
            "Compare_and_swap": (origin, self.place(operation.compare), fetched, rank, target[0]),
        }[operation.call]
        call = (
            WITH_REQUEST.get(operation.call, operation.call) if passive and operation.with_request else operation.call
        )
        request = getattr(w.win, call)(*arguments)
        for *_, datatype in described:
            if datatype is not self.basic:
                datatype.Free()
        return source, result, request
