"""Huge pages for shared memory, which Linux gives only on request (since 6.1). They speed up random access.

A window's pages must come one by one, from the ranks that first touch them. So a thread merges a huge page's worth
later, once all of it is in use. That takes no more memory, and the kernel keeps it on the node that has most of it.
"""

from libc.errno cimport EINVAL, errno
from libc.stdint cimport INT64_MAX
from libc.stdlib cimport realloc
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


cdef struct Page:
    char *start
    int tries


cdef mutex.Mutex lock  # of all below
cdef Page *pages = NULL  # those yet to be merged. Loops go from the last down, since `drop` moves that one
cdef i64 count = 0
cdef bint running = False
cdef bint supported = True


cdef bint collapse(char *start) noexcept nogil:
    global supported
    if madvise(start, HUGE_PAGE, MADV_COLLAPSE) == 0:
        return True
    supported = errno != EINVAL
    return False


cdef void fill(char *start, i64 size) noexcept nogil:
    """Take the whole huge pages within a range now. The kernel wants one small page in each to begin with."""
    cdef i64 at = (<i64>start + HUGE_PAGE - 1) & -<i64>HUGE_PAGE
    while supported and at + HUGE_PAGE <= <i64>start + size:
        (<volatile char *>at)[0] = (<volatile char *>at)[0]
        if not collapse(<char *>at):
            return
        at += HUGE_PAGE


def take(i64 address, i64 size):
    """Give a range its huge pages now, if the kernel can. Nobody may be writing there."""
    with nogil:
        if address % HUGE_PAGE and size >= HUGE_PAGE:  # a window's memory begins behind the heap's tag
            merge_now(<char *>address, 1)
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


cdef void drop(i64 index) noexcept nogil:
    global count
    count -= 1
    pages[index] = pages[count]


cdef bint merge(i64 index) noexcept nogil:
    cdef bint is_merged = collapse(pages[index].start)
    pages[index].tries += 1
    if is_merged or pages[index].tries == TRIES:
        drop(index)
    return is_merged


cdef void *run(void *unused) noexcept nogil:
    global running
    cdef i64 between_passes = FIRST_REST, rest = FIRST_REST, index = INT64_MAX, began
    cdef bint merged_any = False, goes_on = True
    while goes_on:
        usleep(rest // 1000)
        mutex.lock(&lock)
        began, index = now(), min(index, count)
        while index and now() < began + TURN:
            index -= 1
            merged_any |= is_full(pages[index].start) and merge(index)
        rest = (now() - began) * SHARE
        if not index:  # the pass is finished
            between_passes = FIRST_REST if merged_any else min(2 * between_passes, <i64>LONGEST_REST)
            rest, index, merged_any = rest + between_passes, INT64_MAX, False
            goes_on = running = count and supported
        mutex.unlock(&lock)
    return NULL


cdef void merge_when_full(char *start, i64 size) noexcept nogil:
    """`start` is a multiple of a huge page. Without memory or a thread for this, the pages just stay small."""
    global pages, count, running
    cdef i64 added = size // HUGE_PAGE, index
    mutex.lock(&lock)
    cdef Page *grown = <Page *>realloc(pages, (count + added) * sizeof(Page)) if added and supported else NULL
    if grown:
        for index in range(added):
            grown[count + index] = Page(start + index * HUGE_PAGE, 0)
        pages, count = grown, count + added
        running = running or start_thread("osc_rdma pages", run, NULL) == 0
    mutex.unlock(&lock)


cdef void merge_now(char *start, i64 size) noexcept nogil:
    """Take those huge pages of `merge_when_full` that these bytes touch, full or not. Others may be writing there."""
    cdef i64 index
    mutex.lock(&lock)
    for index in reversed(range(count)):
        if supported and start - HUGE_PAGE < pages[index].start < start + size:
            fetch_add(<i64 *>pages[index].start, 0)  # for the one small page that the kernel wants
            merge(index)
    mutex.unlock(&lock)


cdef void forget(char *start, i64 size) noexcept nogil:
    """Call this before the range is unmapped or used for something else."""
    cdef i64 index
    mutex.lock(&lock)
    for index in reversed(range(count)):
        if start <= pages[index].start < start + size:
            drop(index)
    mutex.unlock(&lock)
