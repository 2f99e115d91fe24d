"""Single-copy puts and gets by system call. They are complete when they return: 0, or an error number."""

import os

from libc.errno cimport EFAULT, EINTR, errno
from posix.uio cimport iovec

from osc_rdma._datatypes.layout cimport MAX_RUNS, Cursor, Fragment, Run, advance, pack, rewind, unpack
from osc_rdma._system.linux cimport process_vm_readv, process_vm_writev
from osc_rdma._transports.transfer cimport PUT

cdef enum:
    MOST_BLOCKS = 1024  # IOV_MAX
    BOUNCE = 65536


cdef struct Batch:
    # Blocks of the target, and the contiguous local bytes that go with them.
    int pid
    bint writing
    int count
    char *local
    i64 size
    iovec[MOST_BLOCKS] blocks


cdef int submit(Batch *batch) noexcept nogil:
    """Move the whole batch, going on after a short transfer. Return 0 or an error number."""
    cdef iovec local
    cdef iovec *block = batch.blocks
    cdef i64 moved
    while batch.size:
        local.iov_base, local.iov_len = batch.local, batch.size
        if batch.writing:
            moved = process_vm_writev(batch.pid, &local, 1, block, batch.count, 0)
        else:
            moved = process_vm_readv(batch.pid, &local, 1, block, batch.count, 0)
        if moved < 0 and errno == EINTR:
            continue
        if moved <= 0:
            return errno if moved else EFAULT
        batch.local += moved
        batch.size -= moved
        while batch.count and moved >= <i64>block.iov_len:
            moved -= block.iov_len
            block += 1
            batch.count -= 1
        if moved:
            block.iov_base = <char *>block.iov_base + moved
            block.iov_len -= moved
    return 0


cdef inline int add(Batch *batch, i64 address, i64 size) noexcept nogil:
    batch.blocks[batch.count].iov_base, batch.blocks[batch.count].iov_len = <void *>address, size
    batch.count += 1
    batch.size += size
    return submit(batch) if batch.count == MOST_BLOCKS else 0


cdef int move_packed(Batch *batch, Cursor *target, char *local, i64 size) noexcept nogil:
    cdef Run[MAX_RUNS] runs
    cdef Fragment fragment
    cdef i64 index, block
    cdef int error = 0
    batch.local, batch.size, batch.count = local, 0, 0
    while size and not error:
        advance(target, size, &fragment, runs, MAX_RUNS)
        size -= fragment.bytes
        if fragment.blocks == 0:
            error = add(batch, fragment.address, fragment.bytes)
        for index in range(fragment.blocks):
            for block in range(runs[index].count):
                error = error or add(
                    batch, fragment.address + runs[index].offset + block * runs[index].stride, runs[index].length)
    return error or submit(batch)


cdef int move(int pid, const Transfer *transfer) noexcept nogil:
    cdef Batch batch
    cdef char[BOUNCE] bounce
    cdef Cursor target, local
    cdef i64 size
    cdef int error = 0
    batch.pid, batch.writing = pid, transfer.kind == PUT
    rewind(&local, &transfer.source if batch.writing else &transfer.result)
    rewind(&target, &transfer.target)
    target.address += transfer.aim.remote.address
    if local.shape == NULL:
        return move_packed(&batch, &target, <char *>local.address, target.left)
    while target.left and not error:
        size = min(target.left, <i64>BOUNCE)
        if batch.writing:
            pack(&local, bounce, size)
        error = move_packed(&batch, &target, bounce, size)
        if not batch.writing and not error:
            unpack(&local, bounce, size)
    return error


cdef int move_bytes(int pid, bint writing, char *local, i64 remote, i64 size) noexcept nogil:
    cdef Batch batch
    batch.pid, batch.writing, batch.local, batch.size, batch.count = pid, writing, local, 0, 0
    return add(&batch, remote, size) or submit(&batch)


def probe(int pid, i64 address, i64 nonce):
    """Raise unless this process can read and write the other's memory, which has `nonce` at `address`."""
    cdef i64 word = 0
    cdef int error
    for writing in (False, True):  # a filter may refuse either call; the write puts back the same constant
        error = move_bytes(pid, writing, <char *>&word, address, sizeof(word))
        if error:
            raise OSError(error, f"process_vm_{'write' if writing else 'read'}v: {os.strerror(error)}")
        if word != nonce:
            raise ProcessLookupError(f"process {pid} is not the peer")
