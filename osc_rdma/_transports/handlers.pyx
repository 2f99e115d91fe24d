"""Handlers: compiled functions that run on a batch of records, beside the target's memory.

The target's server runs one for an `APPLY` request, and an origin that maps the memory runs the same itself. So a
handler trusts no key, takes its own locks, and never waits. Unless it returns DONE, it has changed nothing.
"""

cimport cython
from libc.errno cimport EINVAL, ENOMEM
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy

from osc_rdma._datatypes.layout cimport OP_NO_OP, bounds
from osc_rdma._memory cimport segments
from osc_rdma._memory.accumulate_lock cimport SERVER, operate_locked, stripes_of
from osc_rdma._memory.hash_table cimport Table, is_well_formed
from osc_rdma._memory.table_format cimport Bytes, Outcome, extend
from osc_rdma._system cimport spin_lock
from osc_rdma._transports.transfer cimport DONE, LOCK_BUSY, OUT_OF_RANGE


cdef struct Mailbox:
    i64 ticket
    Bytes request, answer
    Mailbox *next


cdef struct Served:
    Control *control
    void *table
    Mailbox *mailboxes  # only the server touches them
    Served *next


cdef Served *served = NULL
cdef i64 served_lock = 0


cdef Status apply(int handler, char *memory, i64 size, Control *control, const Records *records,
                  i64 *answered=NULL) noexcept nogil:
    """A handler may lower `answered`, from the bytes that there is room for to those that it has written."""
    if handler == TABLE_CALL:
        return call_table(control, records, answered)
    return accumulate_scattered(memory, size, control, records)


cdef Status accumulate_scattered(char *memory, i64 size, Control *control, const Records *records) noexcept nogil:
    cdef i64 low, high
    if not bounds(records.keys, &low, &high) or low < 0 or high > size:
        return OUT_OF_RANGE
    cdef unsigned stripes = stripes_of(low, high)
    if operate_locked(control, stripes, SERVER, records.operator, records.keys, <i64>memory, records.operands):
        return DONE
    return LOCK_BUSY


@cython.final
@cython.no_gc
cdef class Mailboxes:
    """While this lives, calls to the domain of that control block go to the table. It must outlive the exposure.

    A request or an answer may be longer than a message. So an origin writes its request to a mailbox, in any number of
    pieces, and right behind that reads the answer: the first read runs the request, and the last closes the mailbox.
    A piece's key is its place, below the call's ticket. No two calls that are under way have the same ticket.
    """

    cdef Served own
    cdef Table table

    def __cinit__(self, i64 control, Table table not None):
        global served
        self.table = table
        spin_lock.lock(&served_lock)
        self.own, served = Served(<Control *>control, <void *>table, NULL, served), &self.own
        spin_lock.unlock(&served_lock)

    def __dealloc__(self):
        cdef Served **place = &served
        if segments.forked:  # the parent's agent may have held the lock, or been amid a change of the mailboxes
            return
        spin_lock.lock(&served_lock)
        while place[0] != &self.own:
            place = &place[0].next
        place[0] = self.own.next
        spin_lock.unlock(&served_lock)
        while self.own.mailboxes:
            close_mailbox(&self.own.mailboxes)


cdef void close_mailbox(Mailbox **place) noexcept nogil:
    cdef Mailbox *mailbox = place[0]
    if mailbox:
        place[0] = mailbox.next
        free(mailbox.request.data)
        free(mailbox.answer.data)
        free(mailbox)


cdef Status call_table(Control *control, const Records *records, i64 *answered) noexcept nogil:
    cdef i64 ticket = records.keys.address >> TICKET_SHIFT, size = records.keys.bytes
    cdef i64 at = records.keys.address - (ticket << TICKET_SHIFT)
    spin_lock.lock(&served_lock)
    cdef Served *found = served
    while found and found.control != control:
        found = found.next
    spin_lock.unlock(&served_lock)
    cdef bint reads = records.operands.result != NULL
    if found == NULL or records.keys.blocks or size & 7 or reads != (records.operator.op == OP_NO_OP):
        return OUT_OF_RANGE
    cdef Mailbox **place = &found.mailboxes
    while place[0] and place[0].ticket != ticket:
        place = &place[0].next
    if reads:
        return read_answer(<Table>found.table, place, at, records.operands.result, answered)
    if not at:
        close_mailbox(place)  # of a call that was interrupted
        open_mailbox(place, ticket)
    cdef char *piece = extend(&place[0].request, size) if place[0] and place[0].ticket == ticket else NULL
    if piece:
        memcpy(piece, records.operands.source, size)
    elif place[0] and place[0].ticket == ticket:
        close_mailbox(place)
    return DONE


cdef inline void open_mailbox(Mailbox **place, i64 ticket) noexcept nogil:
    cdef Mailbox *mailbox = <Mailbox *>calloc(1, sizeof(Mailbox))
    if mailbox:
        mailbox.ticket, mailbox.next, place[0] = ticket, place[0], mailbox


cdef Status read_answer(Table table, Mailbox **place, i64 at, char *result, i64 *answered) noexcept nogil:
    """A mailbox that is missing at the first read has had no memory."""
    cdef Mailbox *mailbox = place[0]
    cdef Outcome refusal = Outcome(sizeof(Outcome), ENOMEM, 0, 0, 0)
    cdef Bytes answer = Bytes(<char *>&refusal, sizeof(Outcome), 0)
    if mailbox and mailbox.answer.size:
        answer = mailbox.answer
    elif mailbox and not is_well_formed(&mailbox.request):
        refusal.error = EINVAL
    elif mailbox and extend(&mailbox.answer, sizeof(Outcome)):
        if not table.attempt(&mailbox.request, &mailbox.answer):
            mailbox.answer.size = 0
            return LOCK_BUSY
        answer = mailbox.answer
    answered[0] = max(min(answered[0], answer.size - at), 0) & -8
    if answered[0]:
        memcpy(result, answer.data + at, answered[0])
    if at + answered[0] >= answer.size:
        close_mailbox(place)
    return DONE
