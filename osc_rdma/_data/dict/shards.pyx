"""Calls to the ranks' hash tables, the shards. Each call is atomic, and the owner's program takes no part.

The table's own code runs every call: here, if the shard is mapped; else in the owner's server, by *apply*; or, on a
transport without one, in the owner's thread of shard_service.pyx.
"""

import os

cimport cython
from cpython.ref cimport PyObject
from libc.errno cimport EFBIG, EINTR, ENOMEM
from libc.stdlib cimport free
from libc.string cimport memcpy

from osc_rdma._data.access cimport Access
from osc_rdma._data.ranks cimport require_usable
from osc_rdma._datatypes.layout cimport OP_NO_OP, OP_REPLACE, TYPE_u8, Operator, contiguous
from osc_rdma._memory.hash_table cimport Table
from osc_rdma._memory.table_format cimport ADD, CLEAR, MARK
from osc_rdma._system.gil cimport HOLD_GIL, release_gil, take_gil_back
from osc_rdma._system.wait cimport ANYONE, Waiter, begin, pause
from osc_rdma._transports.handlers cimport TABLE_CALL, TICKET_SHIFT
from osc_rdma._transports.transfer cimport APPLY, Transfer, begin_transfer

from mpi4py import MPI

from osc_rdma._system import limits
from osc_rdma._system.errors import Error, lost


@cython.final
@cython.freelist(8)
cdef class Call:
    """A request to one rank's table, and its answer. Endpoints hold it while they need either."""

    def __dealloc__(self):
        free(self.request.data)
        free(self.answer.data)


@cython.final
cdef class Shards:
    """`open_table(rank)` maps a shard, or gives None. `ask(rank, request)` is None where the owners have servers."""

    def __init__(self, Domain domain not None, open_table, ask):
        self.domain, self.owners, self.open_table, self.ask = domain, RankOwners(domain), open_table, ask
        self.tables, self.idle_tickets, self.next_ticket = {}, [], domain.rank

    cdef int call(self, Call call) except -1:
        require_usable(self.domain)
        cdef Table table = table_of(self, call.rank) if self.domain.observer is None else None
        return check(call) if table is not None and attempt(table, call) else self.call_all([call])

    cdef int call_all(self, list calls) except -1:
        """To different ranks, side by side."""
        cdef Call call
        cdef list near = [], far = []
        require_usable(self.domain)
        note(self.domain, "calling", calls)
        for call in calls:
            (far if table_of(self, call.rank) is None else near).append(call)
        if far and self.ask is None:
            apply_far(self, far, near)
        else:
            run_near(self, near)
            for call in far:
                fill(&call.answer, self.ask(call.rank, call.request.data[:call.request.size]))
        note(self.domain, "called", calls)
        for call in calls:
            check(call)
        return 0

    def counts(self, ranks):
        calls = [new_call(rank, ADD, 0) for rank in ranks]
        self.call_all(calls)
        return [outcome_of(call).count for call in calls]

    def clear(self):
        self.call_all([new_call(rank, CLEAR, 0) for rank in range(self.domain.size)])

    def add(self, int rank, i64 number):
        """Add to a shard's word. Return that, and its mark."""
        cdef Call call = new_call(rank, ADD, number)
        self.call(call)
        return outcome_of(call).word, outcome_of(call).mark

    def mark(self, int rank, i64 number):
        """Return the shard's mark, which is the first that it was given."""
        cdef Call call = new_call(rank, MARK, number)
        self.call(call)
        return outcome_of(call).mark

    def forget(self):
        """Once the domain is closed. A thread that is amid a call keeps its table mapped."""
        self.tables, self.open_table, self.ask = {}, None, None


cdef inline Outcome *outcome_of(Call call) noexcept:
    return <Outcome *>call.answer.data


cdef int note(Domain domain, str event, list calls) except -1:
    """A call orders the program's other accesses, which `--check` must know."""
    if domain.observer is not None:
        domain.observer.note(event, [(<Call>call).rank for call in calls])
    return 0


cdef inline Table table_of(Shards self, rank):
    try:
        return <Table>self.tables[rank]
    except KeyError:
        pass
    self.domain.require_open()
    table = self.open_table(rank)
    self.domain.require_open()  # another thread may have freed it meanwhile
    return self.tables.setdefault(rank, table)


cdef int check(Call call) except -1:
    cdef i64 error = outcome_of(call).error
    if error < 0:
        raise lost(-error - 1, f"its process has ended while it was changing the entries that rank {call.rank} holds")
    if error:
        cause = f"the access to the entries that rank {call.rank} holds has failed: {os.strerror(error)}"
        raise Error(MPI.ERR_NO_MEM if error in (ENOMEM, EFBIG) else MPI.ERR_OTHER, cause + limits.cause(error))
    return 0


cdef int resize(Bytes *buffer, i64 size) except -1:
    if extend(buffer, size - buffer.size) == NULL:
        raise Error(MPI.ERR_NO_MEM, f"no memory for a message of {size} bytes")
    return 0


cdef int fill(Bytes *buffer, bytearray data) except -1:
    resize(buffer, len(data))
    memcpy(buffer.data, <char *>data, len(data))
    return 0


cdef inline bint attempt(Table table, Call call) noexcept:
    cdef void *thread = release_gil(call.request.size > HOLD_GIL)
    cdef bint is_done = table.attempt(&call.request, &call.answer)
    take_gil_back(thread)
    return is_done


cdef int run_near(Shards self, list calls) except -1:
    """A shard that is busy is left for later, so ranks that call all shards don't queue at one."""
    cdef Waiter waiter
    cdef Call call
    begin(&waiter, NULL)
    while calls := [call for call in calls if not attempt(table_of(self, call.rank), call)]:
        pause(&waiter, self.domain.team, ANYONE)
    return 0


cdef int apply_far(Shards self, list calls, list near) except -1:
    """Do the `near` calls meanwhile. An answer that is longer than its room takes a second round trip."""
    cdef Call call
    cdef Access access = self.owners.begin(len(calls) + len(near) > 1)
    if not self.idle_tickets:
        self.idle_tickets.append(self.next_ticket)
        self.next_ticket += self.domain.size
    cdef i64 ticket = self.idle_tickets.pop(), size
    try:
        for call in calls:
            call.room = max(call.room, call.request.size)  # or the read might take a quicker lane, and have to wait
            resize(&call.answer, call.room)
            outcome_of(call)[0] = Outcome(sizeof(Outcome), EINTR, 0, 0, 0)  # stands if the owner refuses the call
            start(access, call, ticket, OP_REPLACE, 0, call.request.size)
            start(access, call, ticket, OP_NO_OP, 0, call.room)
        if near:
            access.push()
            run_near(self, near)
        access.wait()
        self.domain.require_open()
        for call in calls:
            resize(&call.answer, size := outcome_of(call).size)
            if size > call.room:
                start(access, call, ticket, OP_NO_OP, call.room, size - call.room)
        access.wait()
        return self.domain.require_open()
    finally:
        self.idle_tickets.append(ticket)


cdef int start(Access access, Call call, i64 ticket, int op, i64 at, i64 size) except -1:
    """Write the request to its mailbox, or read from the answer."""
    cdef Transfer transfer
    begin_transfer(&transfer, APPLY, <PyObject *>call)
    transfer.handler, transfer.operator = TABLE_CALL, Operator(op, TYPE_u8, 0)
    if op == OP_REPLACE:
        contiguous(&transfer.source, <i64>call.request.data, size, <PyObject *>call)
    else:
        contiguous(&transfer.result, <i64>call.answer.data + at, size, <PyObject *>call)
    contiguous(&transfer.target, (ticket << TICKET_SHIFT) + at, size, NULL)
    transfer.target.low, transfer.target.high = 0, 1  # all count as updates of one byte, which keeps them in order
    return access.start(call.rank, &transfer)
