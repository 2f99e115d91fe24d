"""Let rxm open on a card whose queues of completions are short.

rxm asks the card for 128 entries for each of 1,024 peers, and fails if it can't have them; a small card has 32,767.
It reads a lower FI_UNIVERSE_SIZE only at the library's first use, which may have been the MPI's. So for a moment the
function with which it opens that queue is replaced by one that settles for fewer entries.
"""

from libc.errno cimport EINVAL

from osc_rdma._transports.ofi.abi cimport fi_cq_attr, fi_ops_domain
from osc_rdma._transports.ofi.library cimport Offer

cdef enum:
    FEWEST = 8192  # for its 4,096 receives, and all that we send at once

cdef fi_ops_domain original


cdef int open_shorter_queue(void *domain, fi_cq_attr *asked, void *made, void *context) noexcept nogil:
    cdef fi_cq_attr options = asked[0]
    cdef int status = original.cq_open(domain, &options, made, context)
    while status == -EINVAL and options.size >= 2 * FEWEST:
        options.size //= 2
        status = original.cq_open(domain, &options, made, context)
    return status


def with_shorter_queues(Offer core not None, step):
    """Return `step()`. `core` is the provider beneath rxm, whose domains all share one table of functions."""
    def patched_step():
        original.cq_open = core.domain.ops.cq_open
        core.domain.ops.cq_open = open_shorter_queue
        try:
            return step()
        finally:
            core.domain.ops.cq_open = original.cq_open

    return core.with_domain(patched_step)
