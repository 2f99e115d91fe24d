"""What the grid programs would be with two-sided MPI, as an experienced author writes them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from examples import halo_exchange, matrix_product

Array = NDArray[Any]
Block = tuple[slice, ...]


def own_block(cart: MPI.Cartcomm, shape: Sequence[int]) -> Block:
    parts = zip(shape, cart.dims, cart.coords, strict=True)
    return tuple(slice(length * part // count, length * (part + 1) // count) for length, count, part in parts)


def halo_update(cart: MPI.Cartcomm, padded: Array) -> Callable[[], None]:
    """A periodic halo of one cell, axis by axis. All views and buffers are made beforehand.

    Contiguous faces travel in place, and a rank that is its own neighbour only copies.
    """
    steps = []
    for axis in range(padded.ndim):
        before, after = cart.Shift(axis, 1)
        for edge, to, halo, source in ((1, before, -1, after), (-2, after, 0, before)):
            sent, received = (padded[(slice(None),) * axis + (index,)] for index in (edge, halo))
            buffers = None if sent.flags.c_contiguous else (sent.copy(), sent.copy())
            steps.append((sent, to if to != cart.rank else None, received, source, buffers))

    def update() -> None:
        for sent, to, received, source, buffers in steps:
            if to is None:
                received[...] = sent
            elif buffers is None:
                cart.Sendrecv(sent, to, 0, received, source)
            else:
                buffers[0][...] = sent
                cart.Sendrecv(buffers[0], to, 0, buffers[1], source)
                received[...] = buffers[1]

    return update


def run_halo_exchange(comm: MPI.Intracomm) -> tuple[Block, Array]:
    cart = comm.Create_cart(MPI.Compute_dims(comm.size, 2), periods=[True, True])
    block = own_block(cart, halo_exchange.SHAPE)
    padded = np.pad(halo_exchange.initial_grid()[block], 1)
    local, update = padded[1:-1, 1:-1], halo_update(cart, padded)
    for _ in range(halo_exchange.STEPS):
        update()
        local[...] = halo_exchange.diffuse(padded)
    cart.Free()
    return block, local


def run_matrix_product(comm: MPI.Intracomm) -> tuple[Block, Array]:
    """SUMMA: each panel is broadcast along the grid's rows and columns. No panel crosses the border of a block."""
    size = matrix_product.SIZE
    cart = comm.Create_cart(MPI.Compute_dims(comm.size, 2))
    row, column = cart.Sub([False, True]), cart.Sub([True, False])
    block = own_block(cart, (size, size))
    a, b = matrix_product.factor(0, block), matrix_product.factor(1, block)
    product = np.zeros_like(a)
    row_starts, column_starts = (np.arange(parts) * size // parts for parts in cart.dims)
    starts = sorted({*range(0, size, matrix_product.PANEL), *row_starts.tolist(), *column_starts.tolist()})
    for start, stop in zip(starts, [*starts[1:], size], strict=True):
        holder = int(np.searchsorted(column_starts, start, "right")) - 1
        if holder == row.rank:
            left = np.ascontiguousarray(a[:, start - block[1].start : stop - block[1].start])
        else:
            left = np.empty((len(a), stop - start))
        row.Bcast(left, holder)
        holder = int(np.searchsorted(row_starts, start, "right")) - 1
        if holder == column.rank:
            right = b[start - block[0].start : stop - block[0].start]
        else:
            right = np.empty((stop - start, b.shape[1]))
        column.Bcast(right, holder)
        product += left @ right
    for each in (row, column, cart):
        each.Free()
    return block, product
