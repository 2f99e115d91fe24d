from libc.string cimport memset

from osc_rdma._core.domain cimport Domain
from osc_rdma._data.ranks cimport RankOwners
from osc_rdma._memory.table_format cimport Bytes, Order, Outcome, Record, extend
from osc_rdma._system.atomics cimport i64


cdef class Call:
    cdef int rank
    cdef Bytes request, answer
    cdef i64 room  # for as much of the answer as is to come in the first round trip


cdef class Shards:
    cdef readonly Domain domain
    cdef RankOwners owners
    cdef dict tables  # by rank, once it has been called: its `Table` if that is mapped, or None
    cdef object open_table, ask
    cdef list idle_tickets
    cdef i64 next_ticket

    cdef int call(self, Call call) except -1
    cdef int call_all(self, list calls) except -1


cdef int check(Call call) except -1


cdef inline Call new_call(int rank, int verb, i64 number):
    cdef Call call = Call.__new__(Call)
    if extend(&call.request, sizeof(Order)) == NULL or extend(&call.answer, sizeof(Outcome)) == NULL:
        raise MemoryError
    cdef Order *order = <Order *>memset(call.request.data, 0, sizeof(Order))
    order.verb, order.number = verb, number
    call.rank, call.room = rank, sizeof(Outcome)
    return call


cdef inline Record *first_asked(Call call) noexcept:
    return <Record *>(call.request.data + sizeof(Order))


cdef inline Record *first_answered(Call call) noexcept:
    return <Record *>(call.answer.data + sizeof(Outcome))
