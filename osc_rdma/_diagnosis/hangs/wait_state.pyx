"""Where a waiting rank stands among the others: what it holds, what it awaits, and the words that tell peers so."""

from cpython.ref cimport PyObject

from osc_rdma._core.domain cimport Domain, peer_of
from osc_rdma._core.submit cimport start_unobserved
from osc_rdma._core.sync.locks cimport Locks
from osc_rdma._core.sync.notify cimport Counters
from osc_rdma._core.sync.pscw cimport post_bit, post_word
from osc_rdma._core.sync.remote_counters cimport HOST_LOCK, LOCK, RemoteCounters, layout, offset_of, read
from osc_rdma._core.target cimport STARTED, Peer
from osc_rdma._memory.control cimport Control
from osc_rdma._system.atomics cimport i64, peek, poke
from osc_rdma._transports.endpoint cimport Completion, new_completion
from osc_rdma._transports.transfer cimport GET, Transfer, describe_bytes

cdef i64 COMPLETES = offset_of(&layout().completes), POSTS = offset_of(&layout().posts)

cdef dict NOTICES = {
    "lock": offset_of(&layout().lock.stuck_holder),
    "host lock": offset_of(&layout().host_lock.stuck_holder),
    "complete": offset_of(&layout().stuck_origin),
}


cdef inline Control *own_control(Domain domain):
    return <Control *><i64>domain.memory.control_address


cdef dict ranks_by_words(Domain domain):
    return {(<Peer>peer).control: peer.rank for peer in domain.touched}


def awaited(Domain domain not None, cause, i64 word):
    """If a wait is on this domain's words: its kind, whose words they are, and whether it is as a reader."""
    if type(cause) is not RemoteCounters or (<RemoteCounters>cause).owner is not domain.memory.control:
        return None
    rank = ranks_by_words(domain)[cause]
    if word & ~1 in (LOCK, HOST_LOCK):
        return "lock" if word & ~1 == LOCK else "host lock", rank, word & 1 == 1
    return "complete" if word == COMPLETES else "post" if word >= POSTS else "fence", rank, False


def late_partner(Domain domain not None, cause):
    """For a wait on this domain's counters: a rank that has not begun the update of ghost cells, or -1. Else None."""
    if type(cause) is not Counters or (<Counters>cause).domain is not domain:
        return None
    for client in domain.held:
        if hasattr(client, "awaited_words"):
            begun, words = client.awaited_words()
            for rank, offset in words:
                if read_word(domain, rank, offset) < begun:
                    return rank
    return -1


cdef i64 read_word(Domain domain, int rank, i64 offset) except? -1:
    cdef bytearray word = bytearray(sizeof(i64))
    cdef Completion completion = new_completion(True, domain)
    cdef Transfer transfer
    describe_bytes(&transfer, GET, offset, <i64><char *>word, len(word), <PyObject *>word)
    transfer.completion, transfer.is_uncounted = <PyObject *>completion, True
    start_unobserved(peer_of(domain, rank), &transfer)
    completion.wait()
    return (<i64 *><char *>word)[0]


def held(Domain domain not None):
    """What others may be waiting for this rank to give up, each in the form of `awaited`."""
    cdef Peer peer
    cdef char *own = <char *>own_control(domain)
    cdef int rank
    ranks = ranks_by_words(domain)
    found = [("complete", peer.rank, False) for peer in domain.touched if peer.target.access == STARTED]
    for rank in range(domain.size):
        if peek(<i64 *>(own + post_word(rank))) & post_bit(rank):  # a post that has had no `Start` yet
            found.append(("complete", rank, False))
    for words, lock_word, is_reader in [] if domain.locks is None else (<Locks>domain.locks).held_lock_words():
        found.append(("lock" if lock_word == LOCK else "host lock", ranks[words], is_reader))
    return found


def post_notice(Domain domain not None, str kind, int rank):
    """Say at that rank that this one holds it, and is stuck."""
    cdef RemoteCounters words = peer_of(domain, rank).control
    cdef i64 offset = NOTICES[kind], old = read(words, offset)
    if words.mapped:
        poke(<i64 *>(words.mapped + offset), domain.rank + 1)
    elif old != domain.rank + 1:
        words.endpoint.finish(words.endpoint.compare_swap(words.remote, offset, old, domain.rank + 1))


def read_notice(Domain domain not None, str kind, int rank):
    """The rank that has last posted one, or -1. It may be long out of date."""
    cdef i64 holder = read(peer_of(domain, rank).control, NOTICES[kind]) - 1
    return holder if 0 <= holder < domain.size else -1


def show_label(Domain domain not None, i64 label):
    poke(&own_control(domain).label, label)


def read_label(Domain domain not None, int rank):
    return read(peer_of(domain, rank).control, offset_of(&layout().label))
