# cython: freethreading_compatible=True, boundscheck=False
"""An extension as a user would write it."""

from cython.parallel cimport prange
from libc.stdint cimport int64_t
from libc.time cimport time, time_t
from posix.unistd cimport usleep

from osc_rdma.capi cimport (
    OSC_RDMA_DOUBLE, OSC_RDMA_INT64, OSC_RDMA_LOCK_SHARED, OSC_RDMA_MAX, OSC_RDMA_SUM, osc_rdma_api, osc_rdma_import,
    osc_rdma_op, osc_rdma_type, osc_rdma_win,
)

cdef extern from * nogil:
    enum: SEQUENTIAL "__ATOMIC_SEQ_CST"
    int64_t load "__atomic_load_n"(int64_t *word, int order)
    void store "__atomic_store_n"(int64_t *word, int64_t value, int order)
    int64_t add "__atomic_fetch_add"(int64_t *word, int64_t value, int order)

cdef enum:  # the words of a state
    REACH, TURNS

cdef const osc_rdma_api *api = osc_rdma_import()


def every_call(window, int rank):
    """On a window of four words, whose unit is a byte, with two counters."""
    cdef int64_t[4] values = [10, 11, 12, 13]
    cdef int64_t[8] seen
    cdef osc_rdma_win *win = api.acquire(window)
    with nogil:
        api.lock(win, rank, OSC_RDMA_LOCK_SHARED, 0)
        api.put(win, values, sizeof(values), rank, 0)
        api.flush(win, rank)
        api.accumulate(win, &values[2], 2, OSC_RDMA_INT64, rank, 0, OSC_RDMA_MAX)
        api.fetch_and_op(win, &values[0], &seen[0], OSC_RDMA_INT64, rank, 16, OSC_RDMA_SUM)
        api.compare_and_swap(win, &values[0], &values[3], &seen[1], OSC_RDMA_INT64, rank, 24)
        api.flush_local(win, rank)
        api.unlock(win, rank)
        api.lock_all(win, 0)
        api.get(win, &seen[2], 8, rank, 8)
        api.flush_local_all(win)
        api.get_notify(win, &seen[3], 8, rank, 16, 0)
        api.put_notify(win, &values[1], 8, rank, 8, 1)
        api.flush_all(win)
        api.wait_notify(win, 1, 1, &seen[4])
        api.reset_notify_value(win, 1, &seen[5])
        api.get_notify_value(win, 1, &seen[6])
        api.wait_notify(win, 0, 1, &seen[7])
        api.sync(win)
        api.unlock_all(win)
    api.release(win)
    return seen


def count_in_threads(window, int ranks, int turns):
    cdef double one = 1
    cdef int turn
    cdef osc_rdma_win *win = api.acquire(window)
    for turn in prange(turns, nogil=True, num_threads=8):
        api.accumulate(win, &one, 1, OSC_RDMA_DOUBLE, turn % ranks, 0, OSC_RDMA_SUM)
    api.flush_all(win)
    api.release(win)


def accumulate(window, statuses, int64_t count=1, int type=OSC_RDMA_INT64, int op=OSC_RDMA_SUM, int64_t disp=0,
               bint is_null=False, first=lambda: None):
    """Twice, on rank 0, after `first()`."""
    cdef int64_t one = 1
    cdef osc_rdma_win *win = api.acquire(window)
    first()
    for _ in range(2):
        statuses.append(
            api.accumulate(win, NULL if is_null else &one, count, <osc_rdma_type>type, 0, disp, <osc_rdma_op>op))
    api.release(win)


def poll(window, int rank):
    """Until the rank's first word is not zero."""
    cdef int64_t seen = 0
    cdef osc_rdma_win *win = api.acquire(window)
    with nogil:
        while not seen and api.get(win, &seen, 8, rank, 0) == 0 and api.flush(win, rank) == 0:
            pass
    api.release(win)


def take_turns(window, int rank, int64_t total, int64_t own, int64_t[::1] tickets, bint notifies):
    """Each turn adds 2 to the word at `total`, and writes and reads that at `own`. Return how many reads were wrong."""
    cdef int64_t one = 1, turn, echo, wrong = 0
    cdef osc_rdma_win *win = api.acquire(window)
    with nogil:
        for turn in range(tickets.shape[0]):
            api.accumulate(win, &one, 1, OSC_RDMA_INT64, rank, total, OSC_RDMA_SUM)
            api.fetch_and_op(win, &one, &tickets[turn], OSC_RDMA_INT64, rank, total, OSC_RDMA_SUM)
            if notifies:
                api.put_notify(win, &turn, 8, rank, own, 0)
            else:
                api.put(win, &turn, 8, rank, own)
            api.flush_all(win)
            api.get(win, &echo, 8, rank, own)
            api.flush(win, rank)
            wrong += echo != turn
    api.release(win)
    return wrong


def stream(window, int rank, int64_t disp, int64_t turns):
    """Additions of 1, with no flush."""
    cdef int64_t one = 1, _turn
    cdef osc_rdma_win *win = api.acquire(window)
    with nogil:
        for _turn in range(turns):
            api.accumulate(win, &one, 1, OSC_RDMA_INT64, rank, disp, OSC_RDMA_SUM)
    api.release(win)


def wait_for_notification(window, first):
    """The value of counter 0 once it is not zero. The wait begins after `first()`."""
    cdef int64_t seen = 0
    cdef osc_rdma_win *win = api.acquire(window)
    first()
    with nogil:
        api.wait_notify(win, 0, 1, &seen)
    api.release(win)
    return seen


def keep_moving(window, int rank, int64_t[::1] places, int64_t[::1] data, int64_t[::1] state):
    """Each turn leaves twice `data` at one of the first `state[REACH]` places, until that is 0."""
    cdef int64_t size = 8 * data.shape[0], reach, place, echo
    cdef osc_rdma_win *win = api.acquire(window)
    with nogil:
        while (reach := load(&state[REACH], SEQUENTIAL)):
            place = places[load(&state[TURNS], SEQUENTIAL) % reach]
            api.put(win, &data[0], 8, rank, place)
            api.flush_all(win)
            api.put_notify(win, &data[0], size, rank, place, 0)
            api.flush(win, rank)
            api.accumulate(win, &data[0], data.shape[0], OSC_RDMA_INT64, rank, place, OSC_RDMA_SUM)
            api.get(win, &echo, 8, rank, place + size)
            api.flush(win, rank)
            add(&state[TURNS], 1, SEQUENTIAL)
    api.release(win)


def watch_turns(int64_t[::1] state, int64_t reach, int64_t turns, int seconds, bint holds_gil):
    """Give `keep_moving` that reach. Return whether it then makes so many turns."""
    cdef time_t deadline = time(NULL) + seconds
    store(&state[REACH], reach, SEQUENTIAL)
    turns += load(&state[TURNS], SEQUENTIAL)
    while load(&state[TURNS], SEQUENTIAL) < turns and time(NULL) < deadline:
        if holds_gil:
            usleep(1000)
        else:
            with nogil:
                usleep(1000)
    return load(&state[TURNS], SEQUENTIAL) >= turns


def get(window, int rank, int64_t disp, int64_t[::1] result):
    """With a flush, and without letting go of the GIL."""
    cdef osc_rdma_win *win = api.acquire(window)
    api.get(win, &result[0], 8 * result.shape[0], rank, disp)
    api.flush(win, rank)
    api.release(win)


def put(window, int rank, int64_t disp, int64_t value):
    cdef osc_rdma_win *win = api.acquire(window)
    with nogil:
        api.put(win, &value, 8, rank, disp)
        api.flush(win, rank)
    api.release(win)
