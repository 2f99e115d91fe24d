"""A channel is what a TCP connection is to `tcp`: two ordered streams of bytes, here cut into a fabric's messages.

Messages may arrive in any order, so each says where its bytes belong. A sender never gets more than a window ahead of
what the reader has taken, so receive buffers are free again at once, whatever the reader does. An origin's first
message proves that it knows the target's secret, and names a token. Any other message without that token is dropped.
The origin's writes and reads are counted here too, so that a target can recall its keys.

All but a `Wire`'s functions need the lock of posting.pyx.
"""

from libc.errno cimport EAGAIN, ECONNABORTED, ECONNRESET, EPIPE, EPROTO, ETIMEDOUT
from libc.stdlib cimport calloc, free, realloc
from libc.string cimport memcpy

from osc_rdma._system.atomics cimport now, poke
from osc_rdma._system.linux cimport fill_randomly
from osc_rdma._transports.messages.authentication cimport BY_ORIGIN, BY_TARGET, is_same, prove
from osc_rdma._transports.ofi cimport abi
from osc_rdma._transports.ofi.inbox cimport WINDOW, store
from osc_rdma._transports.ofi.liveness cimport has_ended
from osc_rdma._transports.ofi.posting cimport (
    READ, SEGMENT, SEND, SMALL, WRITE, lock, new_operation, peer_named, pump, recycle, submit, unlock,
)

cdef enum Kind:
    HELLO     # a `Greeting` follows
    WELCOME   # `value` is the target's number for the channel, and its proof follows
    DATA
    CREDIT    # only for the head's `taken`
    PING
    PONG
    RECALL    # `value` counts the target's recalls: no key that it has lent until now may be used again
    RETURNED  # the answer, once no write or read uses such a key
    CLOSE
    RESET     # the sender has given this process up
    ASK       # whether the target's neighbour, whose identity is `value`, has ended
    ANSWER    # `value` is that identity if so, and otherwise 0
    KINDS

cdef enum:
    MOST_SENDS = 160  # operations of one channel, with its writes and reads
    MOST_SEGMENTS = 8
    MOST_GAPS = 5     # pings in a row at which bytes are missing, and no more have come
    RAREST_PING = 64  # seconds
    SECOND = 1_000_000_000


cdef struct Head:
    uint32_t kind, channel
    uint64_t token
    i64 position  # in the sender's stream: of this message's bytes, or else of its end so far
    i64 taken     # of the receiver's stream
    i64 value


cdef struct Greeting:
    Block proof
    Name name


cdef Channel **table = NULL
cdef i64 table_size = 0


cdef void prove_both(Block secret, const Name *origin, uint64_t token, i64 number, Block *proofs) noexcept nogil:
    """They cover the origin's address, so one that is overheard is of no use to another process."""
    cdef Block digest = Block(origin.identity, 0), part
    cdef size_t index
    for index in range(sizeof(origin.address) // sizeof(Block)):
        memcpy(&part, origin.address + index * sizeof(Block), sizeof(Block))
        digest = prove(secret, digest, part, 2)
    proofs[BY_ORIGIN] = prove(secret, digest, Block(token, number), BY_ORIGIN)
    proofs[BY_TARGET] = prove(secret, digest, Block(token, number), BY_TARGET)


cdef Channel *new_channel(FabricPeer *peer, uint64_t token) noexcept nogil:
    global table, table_size
    cdef i64 number = 0
    while number < table_size and table[number]:
        number += 1
    if number == table_size:
        grown = <Channel **>realloc(table, (table_size + 1) * sizeof(Channel *))
        if grown == NULL:
            return NULL
        grown[table_size] = NULL
        table, table_size = grown, table_size + 1
    cdef Channel *channel = <Channel *>calloc(1, sizeof(Channel)) if peer else NULL
    if channel:
        channel.wire = Wire(send_bytes, receive_bytes, close, NULL, peer.fabric.fd)
        channel.peer, channel.number, channel.token, channel.end = peer, number, token, -1
        table[number] = channel
    return channel


cdef void free_if_unused(Channel *channel) noexcept nogil:
    if not channel.is_closed or channel.operations or channel.is_owing or channel.is_ready:
        return
    table[channel.number] = NULL
    while channel.early:
        early, channel.early = channel.early, channel.early.next
        free(early)
    free(channel.inbox)
    free(channel)


cdef Channel *dial(Fabric *fabric, const Name *name, Block secret) noexcept nogil:
    """Null if there is no memory. Its stream takes no bytes until the target has answered."""
    cdef uint64_t token
    if not fill_randomly(&token, sizeof(token)):
        return NULL
    cdef Channel *channel = new_channel(peer_named(fabric, name), token)
    if channel:
        prove_both(secret, &fabric.name, token, channel.number, channel.proofs)
        owe(channel, HELLO)
    return channel


cdef Channel *channel_at(uint32_t number, uint64_t token) noexcept nogil:
    return table[number] if number < table_size and table[number] and table[number].token == token else NULL


cdef void fail(Channel *channel, int error) noexcept nogil:
    """The peer is lost for good, on all channels. It is told so, since it may wait for what will now never come."""
    cdef i64 index
    if channel.peer.error:
        return
    channel.peer.error = error
    for index in range(table_size):
        if table[index] and table[index].peer == channel.peer:
            mark_ready(table[index])
            table[index].owed = 0
            if error != ECONNRESET and table[index].is_open:
                owe_later(table[index], RESET)


cdef void fail_all(const Fabric *fabric) noexcept nogil:
    """Without a word to the peers. None of the fabric's channels posts anything after this."""
    cdef i64 index
    for index in range(table_size):
        if table[index] and table[index].peer.fabric == fabric:
            fail(table[index], ECONNRESET)
            table[index].owed = 0


cdef void mark_ready(Channel *channel) noexcept nogil:
    if channel.is_target and not (channel.is_ready or channel.is_closed):
        channel.is_ready = True
        channel.next_ready = ready
        poke(<i64 *>&ready, <i64>channel)


# Sending

cdef Operation *operation_for(Channel *channel, i64 room) noexcept nogil:
    """No one channel may hold the whole pool: its peer may have stopped."""
    if channel.operations >= MOST_SENDS or (room > SMALL and channel.segments >= MOST_SEGMENTS):
        return NULL
    cdef Operation *operation = new_operation(channel.peer.fabric, room)
    if operation:
        operation.peer, operation.channel = channel.peer, channel
        channel.operations += 1
        channel.segments += room > SMALL
    return operation


cdef void on_finish(Operation *operation, int error) noexcept nogil:
    cdef Channel *channel = <Channel *>operation.channel
    if error and not channel.is_closed:  # after a close, the peer may end without taking the last messages
        fail(channel, error)
    channel.operations -= 1
    channel.segments -= operation.segment != NULL
    recycle(channel.peer.fabric, operation)
    free_if_unused(channel)


cdef Operation *new_message(Channel *channel, Kind kind, i64 size) noexcept nogil:
    """One with `size` bytes after its head."""
    cdef Operation *operation = operation_for(channel, sizeof(Head) + size)
    if operation:
        operation.verb, operation.size, operation.finish = SEND, sizeof(Head) + size, on_finish
        # Only a ping asks whether it has arrived, which costs some providers a message.
        operation.flags = abi.FI_TRANSMIT_COMPLETE if kind == PING else abi.FI_INJECT_COMPLETE
        (<Head *>operation.local)[0] = Head(kind, channel.far_number, channel.token, channel.sent, channel.taken, 0)
        channel.reported = channel.taken
    return operation


cdef i64 send_bytes(Wire *wire, const char *first, i64 first_size, const char *second, i64 second_size) noexcept nogil:
    cdef Channel *channel = <Channel *>wire
    cdef Operation *operation
    cdef i64 done = 0, size, of_first
    if not lock():
        return -ECONNABORTED
    while channel.is_open and not channel.peer.error:
        size = min(first_size + second_size - done, WINDOW - (channel.sent - channel.far_taken),
                   min(<i64>SEGMENT, channel.peer.fabric.largest) - <i64>sizeof(Head))
        operation = new_message(channel, DATA, size) if size else NULL
        if operation == NULL:
            break
        of_first = max(min(first_size - done, size), 0)
        if of_first:
            memcpy(operation.local + sizeof(Head), first + done, of_first)
        if size > of_first:
            memcpy(operation.local + sizeof(Head) + of_first, second + (done + of_first - first_size), size - of_first)
        channel.sent += size
        done += size
        submit(operation)
    done = done or -(channel.peer.error or EAGAIN)
    unlock()
    return done


cdef bint send_owed(Channel *channel, Kind kind) noexcept nogil:
    """Send a message that is owed, unless it must wait."""
    cdef i64 size = sizeof(Greeting) if kind == HELLO else sizeof(Block) if kind == WELCOME else 0
    if kind == RETURNED and channel.finished < channel.answer_at:
        return False
    if kind == CLOSE and channel.finished < channel.begun:  # a target takes it for the return of all keys
        return False
    cdef Operation *operation = new_message(channel, kind, size)
    if operation == NULL:
        return False
    cdef Head *head = <Head *>operation.local
    head.value = channel.number if kind <= WELCOME else channel.suspect if kind >= ASK else channel.recalls
    if kind == HELLO:
        (<Greeting *>(head + 1))[0] = Greeting(channel.proofs[BY_ORIGIN], channel.peer.fabric.name)
    elif kind == WELCOME:
        (<Block *>(head + 1))[0] = channel.proofs[BY_TARGET]
    submit(operation)
    return True


cdef void owe_later(Channel *channel, Kind kind) noexcept nogil:
    global owing
    channel.owed |= 1 << <int>kind
    if not channel.is_owing:
        channel.is_owing = True
        channel.next_owing, owing = owing, channel


cdef void owe(Channel *channel, Kind kind) noexcept nogil:
    if not channel.peer.error and (channel.owed & 1 << <int>kind or not send_owed(channel, kind)):
        owe_later(channel, kind)


cdef bint progress(Fabric *fabric) noexcept nogil:
    """Take completions, and send what is owed. Say whether anything has completed."""
    global owing
    cdef bint moved = pump(fabric)
    cdef Channel *rest = owing
    cdef int kind
    owing = NULL
    while rest:
        channel, rest = rest, rest.next_owing
        for kind in range(KINDS):
            if channel.owed & 1 << kind and send_owed(channel, <Kind>kind):
                channel.owed &= ~(1 << kind)
        channel.is_owing = channel.owed != 0 and not channel.peer.error
        if channel.is_owing:
            channel.next_owing, owing = owing, channel
        else:
            free_if_unused(channel)
    return moved


cdef void close_channel(Channel *channel) noexcept nogil:
    """It goes once its last messages have."""
    if channel.is_open and not channel.is_target:
        owe(channel, CLOSE)
    channel.is_closed = True
    free_if_unused(channel)


cdef void close(Wire *wire) noexcept nogil:
    if lock():
        close_channel(<Channel *>wire)
        unlock()


# Receiving

cdef i64 receive_bytes(Wire *wire, char *into, i64 size) noexcept nogil:
    cdef Channel *channel = <Channel *>wire
    if not lock():
        return -ECONNABORTED
    if channel.taken == channel.arrived and not channel.is_target:  # the server does this once for all its channels
        progress(channel.peer.fabric)
    cdef i64 count = min(size, channel.arrived - channel.taken)
    if count:
        memcpy(into, channel.inbox + (channel.taken - channel.base), count)
        channel.taken += count
        if channel.taken - channel.reported >= WINDOW // 2:
            owe(channel, CREDIT)
    elif channel.peer.error or channel.taken != channel.end:
        count = -(channel.peer.error or EAGAIN)
    unlock()
    return count


cdef void greet(Fabric *fabric, const Head *head) noexcept nogil:
    cdef const Greeting *greeting = <const Greeting *>(head + 1)
    cdef Block[2] proofs
    prove_both(own_secret, &greeting.name, head.token, head.value, proofs)
    if not is_same(&proofs[BY_ORIGIN], &greeting.proof):
        return
    cdef Channel *channel = new_channel(peer_named(fabric, &greeting.name), head.token)
    if channel:
        channel.far_number, channel.proofs[BY_TARGET] = head.value, proofs[BY_TARGET]
        channel.is_target = channel.is_open = True
        owe_later(channel, RESET if channel.peer.error else WELCOME)


cdef int look_for_gap(Channel *channel, i64 sent) noexcept nogil:
    """A provider that connects again after a break may have lost messages without a word."""
    channel.gaps = channel.gaps + 1 if sent > channel.arrived == channel.arrived_at_ping else 0
    channel.arrived_at_ping = channel.arrived
    return EPIPE if channel.gaps >= MOST_GAPS else 0


cdef int take_message(Channel *channel, const Head *head, i64 size) noexcept nogil:
    """Return an error number, or 0."""
    if head.kind == RESET:
        return ECONNRESET
    if head.taken > channel.sent or head.kind >= KINDS:
        return EPROTO
    channel.far_taken, channel.silences = max(channel.far_taken, head.taken), 0
    if head.kind == DATA:
        return 0 if channel.is_closed else store(channel, head.position, <const char *>(head + 1), size)
    if head.kind == WELCOME:
        if channel.is_open or size != sizeof(Block) or not is_same(<Block *>(head + 1), &channel.proofs[BY_TARGET]):
            return EPROTO
        channel.far_number, channel.is_open = head.value, True
    elif head.kind == PING or head.kind == PONG:
        if head.kind == PING:
            owe(channel, PONG)
        else:
            channel.is_asking = False  # in case the answer was lost
        return 0 if channel.is_closed else look_for_gap(channel, head.position)
    elif head.kind == RECALL and not channel.is_target:
        poke(&channel.recalls, max(channel.recalls, head.value))
        channel.answer_at = channel.begun
        owe(channel, RETURNED)
    elif head.kind == RETURNED:
        channel.recalls_answered = max(channel.recalls_answered, head.value)
    elif head.kind == CLOSE:
        channel.end = head.position
    elif head.kind == ASK:
        channel.suspect = head.value if has_ended(head.value) else 0
        owe(channel, ANSWER)
    elif head.kind == ANSWER:
        channel.ended, channel.is_asking = head.value or channel.ended, False
    return 0


cdef void on_receive(Operation *operation, int error) noexcept nogil:
    """A receive that has failed names no sender. That one learns of it, or else its gap is found."""
    cdef const Head *head = <const Head *>operation.local
    cdef i64 size = -1 if error else operation.size - <i64>sizeof(Head)
    cdef Channel *channel
    if size == sizeof(Greeting) and head.kind == HELLO:
        greet(operation.peer.fabric, head)
    elif size >= 0 and (channel := channel_at(head.channel, head.token)) != NULL:
        if channel.peer.error:
            if head.kind == PING:
                owe_later(channel, RESET)
        elif error := take_message(channel, head, size):
            fail(channel, error)
        mark_ready(channel)
    submit(operation)


cdef void probe(Channel *channel) noexcept nogil:
    """During a long wait. A message to a process that has ended fails, and that is how it is found out.

    A stopped one's card takes only so many, so pings grow rare. With no card, silence is all there is to go by.
    """
    cdef i64 time = now()
    if time - channel.probed < SECOND:
        return
    channel.probed = time
    channel.silences += 1
    if channel.peer.fabric.is_software and channel.silences * SECOND > channel.peer.fabric.patience + SECOND:
        fail(channel, ETIMEDOUT)
    elif not channel.silences & (channel.silences - 1) or channel.silences % RAREST_PING == 0:
        owe(channel, PING)  # before the welcome too: the target then drops it, but it can still fail


cdef void ask(Channel *channel, i64 suspect) noexcept nogil:
    """One question at a time, since the target may be stopped."""
    if channel.is_open and not channel.is_asking:
        channel.suspect, channel.is_asking = suspect, True
        owe(channel, ASK)


# Writes and reads

cdef i64 recall(Channel *channel) noexcept nogil:
    """Take back all keys that were lent over a target's channel. Return what `recalls_answered` will then reach."""
    channel.recalls += 1
    owe(channel, RECALL)
    return channel.recalls


cdef Outcome begin_transfer(Channel *channel, const Rdma *rdma) noexcept nogil:
    """If it is begun, its number is the channel's `begun`. One that is staged is at most a segment."""
    cdef Fabric *fabric = channel.peer.fabric
    if 0 <= rdma.recalls != channel.recalls:
        return RECALLED
    if channel.peer.error or channel.begun - channel.finished >= MOST_TRANSFERS:
        return NO_ROOM
    cdef Operation *operation = operation_for(channel, rdma.size if rdma.is_staged else 0)
    if operation == NULL:
        return NO_ROOM
    channel.begun += 1
    operation.verb, operation.size, operation.finish = rdma.verb, rdma.size, on_transfer
    operation.remote, operation.key, operation.number = rdma.remote, rdma.key, channel.begun
    operation.flags = abi.FI_DELIVERY_COMPLETE if rdma.verb == WRITE and fabric.delivers else 0
    if not rdma.is_staged:
        operation.local, operation.descriptor = rdma.local, rdma.descriptor
    elif rdma.verb == WRITE:
        memcpy(operation.local, rdma.local, rdma.size)
    else:
        operation.result = rdma.local
    fabric.staged += rdma.is_staged
    cdef bint injects = rdma.verb == WRITE and not rdma.is_staged and rdma.size <= fabric.inject_size
    if injects:
        operation.flags |= abi.FI_INJECT
    cdef bint is_posted = submit(operation)
    return INJECTED if (injects and is_posted) or (rdma.is_staged and rdma.verb == WRITE) else BEGUN


cdef void on_transfer(Operation *operation, int error) noexcept nogil:
    cdef Channel *channel = <Channel *>operation.channel
    cdef Fabric *fabric = channel.peer.fabric
    if error:
        fail(channel, error)
    elif operation.verb == WRITE and not fabric.delivers:  # a read of its last byte can't overtake it
        operation.remote += operation.size - 1
        operation.verb, operation.flags, operation.size = READ, 0, 1
        operation.local, operation.descriptor = operation.data, fabric.pool.descriptor
        submit(operation)
        return
    elif operation.result:
        memcpy(operation.result, operation.local, operation.size)
    channel.silences = 0
    channel.is_done[operation.number % MOST_TRANSFERS] = True
    while channel.is_done[(channel.finished + 1) % MOST_TRANSFERS]:
        poke(&channel.finished, channel.finished + 1)
        channel.is_done[channel.finished % MOST_TRANSFERS] = False
    on_finish(operation, error)
