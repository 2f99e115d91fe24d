"""Wait for lock words. _memory/lock_protocol.pyx says how contenders queue, and this is who runs that for a call.

A `Lock` of a rank that is reached by messages is left to that rank's server, which answers once it holds the lock. Any
other call contends itself. A look at a lock word that is not mapped is then a round trip, so those far back in a queue
look seldom: see `time_to_rest`.
"""

cimport cython
from cpython.ref cimport PyObject
from libc.stdlib cimport calloc, free

from osc_rdma._core.sync.remote_counters cimport HOST_LOCK, LOCK, read
from osc_rdma._memory.control cimport Call, Control
from osc_rdma._memory.lock_protocol cimport (
    EXCLUSIVELY, TURN, WITH_HOST_LOCK, Messenger, QueueEntry, advance, attempt, call_for, host_writer, is_called,
    is_free, leave_queue, map_entry, queue_ahead, reader, writer,
)
from osc_rdma._system.atomics cimport now
from osc_rdma._system.wait cimport ANYONE, Waiter, begin, end, pause
from osc_rdma._transports.endpoint cimport Atomic

from mpi4py import MPI

cdef enum:  # nanoseconds
    LONGEST_REST = 250_000    # for each 1 of a queue's length
    UNCALLED_LOOK = 50_000    # between the looks of a waiter that is far back, which may have to pass
    LOOK_EVERY = 500_000_000  # during a wait for a grant


cdef class LockRequest:
    """One call's request for its lock words."""

    cdef int take(self) except -1:
        raise NotImplementedError

    cdef int acquire(self, list unreleased) except -1:
        """Take all lock words, or raise with none."""
        try:
            return self.take()
        except BaseException:
            try:  # not `contextlib.suppress`, whose bytecode would let a second interrupt in before `give_up`
                self.give_up(unreleased)
            except MPI.Exception:
                pass  # the first exception names the cause
            raise

    cdef int give_up(self, list unreleased) except -1:
        """Leave every lock word and queue, even if one fails. An interrupt puts it in `unreleased`, to try again."""
        raise NotImplementedError


cdef inline i64 word_for_diagnosis(i64 lock_word, bint is_reader) noexcept:
    return lock_word + is_reader  # an offset is even


@cython.final
@cython.freelist(8)
cdef class ProxyRequest(LockRequest):
    """The target's server contends, for the lock words that `wish` names."""

    def __init__(self, RemoteCounters words not None, int wish):
        self.words, self.wish = words, wish

    cdef int take(self) except -1:
        cdef Waiter waiter
        cdef i64 looked = 0
        begin(&waiter, NULL)
        self.words.endpoint.ask_for_lock(self.words.remote, self.wish, &self.grant)
        try:
            while not self.words.endpoint.is_granted(&self.grant, &waiter):
                pause(&waiter, self.words.progress, ANYONE)
                if waiter.turns >= 256 and now() - max(looked, waiter.began) >= LOOK_EVERY:
                    end(&waiter)
                    waiter.word, looked = self.obstacle(), now()
                    waiter.cause = <PyObject *>self.words if waiter.word else NULL
        finally:
            end(&waiter)
            self.words.endpoint.forget_grant(&self.grant)
        return 0

    cdef i64 obstacle(self) except? -1:
        """The lock word that is held against us, for the diagnosis of hangs; or 0. This also finds a lost target."""
        if read(self.words, LOCK) & (writer.conflicts if self.wish & EXCLUSIVELY else reader.conflicts):
            return word_for_diagnosis(LOCK, not self.wish & EXCLUSIVELY)
        if self.wish & WITH_HOST_LOCK and read(self.words, HOST_LOCK) & host_writer.conflicts:
            return word_for_diagnosis(HOST_LOCK, False)
        return 0

    cdef int give_up(self, list unreleased) except -1:
        try:
            if self.grant.number:
                self.words.endpoint.cancel_lock(self.words.remote, self.wish, self.grant.number)
        except MPI.Exception:
            raise
        except BaseException:
            unreleased.append(self)
            raise
        return 0


@cython.final
@cython.internal
@cython.freelist(8)
cdef class Place:
    """Where a lock word lies. Unless it is mapped, this is the context of `by_atomics`."""

    cdef RemoteCounters words
    cdef i64 lock_word
    cdef dict answers  # that are awaited, by word


cdef int add_by_atomic(void *context, int word, i64 value, bint fetches) except -1 with gil:
    cdef Place place = <Place>context
    cdef i64 offset = place.lock_word + word * sizeof(i64)
    if not fetches:
        return place.words.endpoint.signal(place.words.remote, offset, value, False)
    place.answers[word] = place.words.endpoint.fetch_add(place.words.remote, offset, value)
    return 0


cdef int send_atomics(void *context) except -1 with gil:
    return (<Place>context).words.endpoint.send()


cdef int finish_atomics(void *context, i64 *seen) except -1 with gil:
    cdef Place place = <Place>context
    while place.answers:
        word, answer = place.answers.popitem()
        seen[<int>word] = place.words.endpoint.finish(<Atomic>answer)
    return 0


cdef Messenger by_atomics = Messenger(add_by_atomic, send_atomics, finish_atomics)


cdef inline i64 time_to_rest(i64 waited, i64 ahead_at_first, i64 ahead) noexcept:
    """Nanoseconds until the next look: half of what the queue ahead will take at its pace so far, less the last turn.

    A wait then takes looks by the logarithm of the queue's length. The pace may quicken, and a waiter that is late
    holds up those behind it. So a rest is never more than a quarter of the time that has been waited.
    """
    cdef i64 pace = waited // (max(ahead_at_first - ahead, 0) + TURN)
    return min((ahead - TURN) * min(pace // 2, <i64>LONGEST_REST), waited // 4)


@cython.final
@cython.freelist(8)
cdef class OwnRequest(LockRequest):
    """The caller contends, for up to `most` lock words. `attempted`: it has tried them already, and failed."""

    def __init__(self, int most, bint hurried, bint attempted):
        self.contender.entries = <QueueEntry *>calloc(most, sizeof(QueueEntry))
        if self.contender.entries == NULL:
            raise MemoryError("no memory for a lock's queue")
        self.places, self.contender.hurried, self.attempted = [], hurried, attempted

    def __dealloc__(self):
        free(self.contender.entries)

    cdef int add_lock_word(self, RemoteCounters words, i64 lock_word, const Role *role) except -1:
        cdef QueueEntry *entry = &self.contender.entries[self.contender.count]
        cdef Place place = Place.__new__(Place)
        place.words, place.lock_word = words, lock_word
        self.places.append(place)
        entry.role, entry.met = role, words.met[lock_word == HOST_LOCK]
        if words.mapped:
            map_entry(entry, <Control *>words.mapped, lock_word == HOST_LOCK)
        else:
            place.answers, entry.messenger, entry.context = {}, &by_atomics, <void *>place
        self.contender.count += 1
        return 0

    cdef int take(self) except -1:
        cdef bint taken = (not self.attempted and attempt(&self.contender)) or advance(&self.contender)
        while not taken:
            taken = self.wait_at_entry()
        return 0

    cdef bint wait_at_entry(self) except -1:
        """Until all lock words are held, which returns True; or until the wait needs another bell."""
        cdef int index = self.contender.awaited
        cdef const QueueEntry *entry = &self.contender.entries[index]
        cdef Place place = self.places[index]
        cdef Waiter waiter
        cdef i64 ahead_at_first = queue_ahead(entry), due = 0
        cdef Call *call = call_for(entry)
        begin(&waiter, &call.bell if call else entry.bell)
        waiter.word = word_for_diagnosis(place.lock_word, entry.role == &reader)
        try:
            while self.contender.awaited == index and call_for(entry) == call:
                waiter.cause = NULL if is_free(entry) else <PyObject *>place.words
                pause(&waiter, place.words.progress, ANYONE)
                if call and not is_called(entry, call):
                    if now() < max(due, waiter.began + UNCALLED_LOOK) and not waiter.sleeping:
                        continue
                    due = now() + UNCALLED_LOOK
                elif entry.mapped == NULL and queue_ahead(entry) > TURN:
                    due = now()
                    due += time_to_rest(due - waiter.began, ahead_at_first, queue_ahead(entry))
                    while now() < due:
                        pause(&waiter, place.words.progress, ANYONE)
                if advance(&self.contender):
                    return True
        finally:
            end(&waiter)
        return False

    cdef int give_up(self, list unreleased) except -1:
        cdef int index
        failure = None
        for index in range(self.contender.count):
            entry = &self.contender.entries[index]
            try:
                leave_queue(entry, 0)
            except MPI.Exception as error:
                entry.held = entry.marks = entry.queued = 0  # out of reach for good
                failure = failure or error
            except BaseException as error:
                unreleased.append(self)
                failure = error
        if failure is not None:
            raise failure
        return 0
