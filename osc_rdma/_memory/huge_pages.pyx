"""Huge pages for shared memory, which Linux gives only on request (since 6.1). They speed up random access.

A window's pages must come one by one, from the ranks that first touch them. So a thread merges a huge page's worth
later, once all of it is in use. That takes no more memory, and the kernel keeps it on the node that has most of it.
"""

from libc.errno cimport EINVAL, errno
from libc.stdlib cimport calloc, free
from posix.mman cimport madvise, mincore
from posix.unistd cimport usleep

from osc_rdma._memory.files cimport HUGE_PAGE, page
from osc_rdma._system cimport mutex
from osc_rdma._system.atomics cimport fetch_add, now
from osc_rdma._system.linux cimport MADV_COLLAPSE
from osc_rdma._system.threads cimport start_thread

cdef enum:
    SHARE = 20            # the thread works for one part in this many of the time
    TURN = 1_000_000      # nanoseconds of work between two rests
    TRIES = 8             # for one huge page: the kernel never moves a page that a card has registered
    FIRST_REST = 100_000_000
    LONGEST_REST = 2_000_000_000


cdef struct Range:
    char *start
    i64 count, left  # huge pages
    i64 position     # the next one to look at
    Range *next
    int[1] tries     # for each; `TRIES` once it is done with


cdef mutex.Mutex lock  # of all below
cdef Range *ranges = NULL
cdef bint running = False
cdef bint supported = True


cdef bint collapse(char *start, i64 size) noexcept nogil:
    global supported
    if madvise(start, size, MADV_COLLAPSE) == 0:
        return True
    supported = errno != EINVAL
    return False


cdef void fill(char *start, i64 size) noexcept nogil:
    """Take the whole huge pages within a range now. The kernel wants one small page in each to begin with."""
    cdef i64 at = (<i64>start + HUGE_PAGE - 1) & -<i64>HUGE_PAGE
    while supported and at + HUGE_PAGE <= <i64>start + size:
        (<volatile char *>at)[0] = (<volatile char *>at)[0]
        if not collapse(<char *>at, HUGE_PAGE):
            return
        at += HUGE_PAGE


def take(i64 address, i64 size):
    """Give a range its huge pages now, if the kernel can. Nobody may be writing there."""
    with nogil:
        fill(<char *>address, size)


cdef bint is_full(char *start) noexcept nogil:
    cdef unsigned char[512] present
    cdef i64 index
    if mincore(start + HUGE_PAGE - page, page, present) or not present[0] & 1:  # the quick answer for most
        return False
    if mincore(start, HUGE_PAGE, present):
        return False
    for index in range(HUGE_PAGE // page):
        if not present[index] & 1:
            return False
    return True


cdef bint merge(Range *within, i64 index) noexcept nogil:
    cdef bint is_merged = collapse(within.start + index * HUGE_PAGE, HUGE_PAGE)
    within.tries[index] = TRIES if is_merged else within.tries[index] + 1
    within.left -= within.tries[index] == TRIES
    return is_merged


cdef bint take_turn(bint *merged_any) noexcept nogil:
    """Go on with the pass over all ranges for a moment. Return whether it is finished."""
    cdef i64 deadline = now() + TURN
    cdef Range *each = ranges
    cdef char *start
    while each:
        while each.left and each.position < each.count:
            if now() > deadline:
                return False
            start = each.start + each.position * HUGE_PAGE
            if each.tries[each.position] < TRIES and is_full(start):
                merged_any[0] |= merge(each, each.position)
            each.position += 1
        each = each.next
    return True


cdef bint begin_pass() noexcept nogil:
    """Return whether anything is left to merge."""
    cdef Range *each = ranges
    cdef i64 left = 0
    while each:
        each.position = 0
        left += each.left
        each = each.next
    return left and supported


cdef void *run(void *unused) noexcept nogil:
    global running
    cdef i64 between_passes = FIRST_REST, rest = FIRST_REST, began
    cdef bint merged_any = False, goes_on = True
    while goes_on:
        usleep(rest // 1000)
        mutex.lock(&lock)
        began = now()
        rest = 0
        if take_turn(&merged_any):
            between_passes = FIRST_REST if merged_any else min(2 * between_passes, <i64>LONGEST_REST)
            rest, merged_any = between_passes, False
            goes_on = running = begin_pass()
        rest += (now() - began) * SHARE
        mutex.unlock(&lock)
    return NULL


cdef void merge_when_full(char *start, i64 size) noexcept nogil:
    """`start` is a multiple of a huge page. Without memory or a thread for this, the pages just stay small."""
    global ranges, running
    cdef i64 count = size // HUGE_PAGE
    cdef Range *added = <Range *>calloc(1, sizeof(Range) + count * sizeof(int)) if count and supported else NULL
    if added == NULL:
        return
    added.start = start
    added.count = added.left = count
    mutex.lock(&lock)
    added.next, ranges = ranges, added
    running = running or start_thread("osc_rdma pages", run, NULL) == 0
    mutex.unlock(&lock)


cdef void merge_now(char *start, i64 size) noexcept nogil:
    """Take those huge pages of `merge_when_full` that these bytes touch, full or not. Others may be writing there."""
    cdef i64 index
    mutex.lock(&lock)
    cdef Range *each = ranges
    while each:
        index = max(start - each.start, 0) // HUGE_PAGE
        while supported and index < each.count and each.start + index * HUGE_PAGE < start + size:
            if each.tries[index] < TRIES:
                fetch_add(<i64 *>(each.start + index * HUGE_PAGE), 0)  # for the one small page that the kernel wants
                merge(each, index)
            index += 1
        each = each.next
    mutex.unlock(&lock)


cdef void forget(char *start) noexcept nogil:
    """Call this before the range is unmapped or used for something else."""
    cdef Range **place = &ranges
    cdef Range *found
    mutex.lock(&lock)
    while place[0] and place[0].start != start:
        place = &place[0].next
    found = place[0]
    if found:
        place[0] = found.next
        free(found)
    mutex.unlock(&lock)
