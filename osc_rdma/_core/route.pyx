"""Which protocol carries which transfer. Each declares what it takes and needs, and nothing else chooses.

A target's table follows from its features alone, so targets that are alike share one.

    endpoint      it has one, for puts and gets on any host memory
    applies       that has the target run accumulates and handlers, in order
    copies        that does contiguous accumulates from here
    native        that may have accumulates of its own, which the program has asked for
    mapped lock   its accumulate lock is mapped, and the processor's atomics are the window's

So for one origin, a given element is always updated the same way, or by ways that are complete when they return.
"""

import itertools

from libc.stdint cimport INT64_MAX

from osc_rdma._memory.accumulate_lock cimport STRIPE_BYTES
from osc_rdma._transports.transfer cimport ACCUMULATE, APPLY, GET, MAPPED, ON_DEVICE, ORDINARY, PUT, SPLIT

cdef tuple MOVES = (PUT, GET), UPDATES = (ACCUMULATE, APPLY), ANY_LAYOUT = (CONTIGUOUS, STRIDED_TARGET, STRIDED_ORIGIN)
cdef tuple HOST = (ORDINARY, MAPPED)

# The best first. Each has its operations, its layouts, its kinds of target memory, whether the origin's is on a
# device, the features that it needs, and its largest size.
cdef tuple PROTOCOLS = (
    (MAPPED_BLOCK, MOVES, [CONTIGUOUS], [MAPPED], False, [], BLOCK),
    (MAPPED_BLOCK, [ACCUMULATE], [CONTIGUOUS], [MAPPED], False, ["mapped lock"], STRIPE_BYTES),
    (MAPPED_COPY, MOVES, ANY_LAYOUT, [MAPPED], False, [], INT64_MAX),
    (MAPPED_TURNS, UPDATES, ANY_LAYOUT, [MAPPED], False, ["mapped lock"], INT64_MAX),
    (BY_ENDPOINT, MOVES, ANY_LAYOUT, [ORDINARY], False, ["endpoint"], INT64_MAX),
    (BY_ENDPOINT, UPDATES, ANY_LAYOUT, HOST, False, ["applies"], INT64_MAX),
    (BY_ENDPOINT, [ACCUMULATE], [CONTIGUOUS], [ORDINARY], False, ["copies", "mapped lock"], INT64_MAX),
    (NATIVE_ACCUMULATE, UPDATES, ANY_LAYOUT, HOST, False, ["native"], INT64_MAX),
    (FRAGMENTS, UPDATES, ANY_LAYOUT, HOST, False, [], INT64_MAX),
    (ACROSS_REGIONS, MOVES + UPDATES, ANY_LAYOUT, [SPLIT], False, [], INT64_MAX),
    (BY_DEVICE, MOVES + UPDATES, ANY_LAYOUT, [ON_DEVICE], False, [], INT64_MAX),
    (BY_DEVICE, MOVES + UPDATES, ANY_LAYOUT, [ON_DEVICE], True, [], INT64_MAX),
    (STAGED, MOVES + UPDATES, ANY_LAYOUT, [*HOST, SPLIT], True, [], INT64_MAX),
)

cdef dict routes = {}


cdef const Route *route_for(frozenset features) except NULL:
    """It lasts as long as the process."""
    if features not in routes:
        routes.setdefault(features, new_route(features))
    return <const Route *><char *><bytearray>routes[features]


cdef bytearray new_route(frozenset features):
    cdef bytearray memory = bytearray(sizeof(Route))
    cdef Route *route = <Route *><char *>memory
    cdef Choice *choices
    cdef int kind, layout, target, from_device
    for protocol, kinds, layouts, targets, from_device, needs, largest in PROTOCOLS:
        for kind, layout, target in itertools.product(kinds, layouts, targets) if features.issuperset(needs) else ():
            choices = route.choices[kind][layout][target][from_device]
            if choices[1].protocol == NO_PROTOCOL:
                choices[choices[0].protocol != NO_PROTOCOL] = Choice(largest, protocol)
    return memory
