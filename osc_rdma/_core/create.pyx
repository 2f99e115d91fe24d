"""Make a domain. In the usual case that is one all-gather, which also tells every rank if one of them has failed."""

import os

cimport cython
from cpython.ref cimport Py_INCREF

from osc_rdma._core.peer_table cimport DEVICE, FAILED, PRIVATE, Record
from osc_rdma._core.window_memory cimport drop_unpinned
from osc_rdma._memory cimport segments
from osc_rdma._team.shm_collectives cimport ROW, ShmCollectives

from mpi4py import MPI

from osc_rdma._core import negotiation
from osc_rdma._memory import files
from osc_rdma._memory.heap import Allocation
from osc_rdma._memory.view import View
from osc_rdma._system.signals import Deferral
from osc_rdma._team import collectives
from osc_rdma._team.team import Team, WithoutCopy
from osc_rdma._transports.interface import Role

cdef int CREATE = MPI.WIN_FLAVOR_CREATE, ALLOCATE = MPI.WIN_FLAVOR_ALLOCATE
cdef int SHARED = MPI.WIN_FLAVOR_SHARED, DYNAMIC = MPI.WIN_FLAVOR_DYNAMIC
cdef object IN_PLACE = MPI.IN_PLACE, CONTROL = Role.CONTROL, DATA = Role.DATA
cdef list abandoned = []  # creations that were interrupted here, and may have succeeded elsewhere
Py_INCREF(abandoned)  # peers may use their memory after the interpreter has freed its objects

assert sizeof(Record) == ROW * sizeof(i64)


cdef Creation create(comm, spec):
    cdef Creation creation
    cdef bint settled
    team = Team.existing(comm)
    if team is None:
        with collectives.together(comm):
            Team(comm)
            abandoned.append(creation := create(comm, spec))
        abandoned.remove(creation)
        return creation
    creation = Creation(comm, team, spec)
    try:
        creation.exchange()
        settled = is_settled(creation)
        if settled and not creation.plan.serves_host_locks:
            return creation
        deferral = Deferral()
    except BaseException:
        abandon(creation) if creation.announced else undo(creation)
        raise
    with deferral:
        try:
            negotiation.serve_host_locks(creation) if settled else negotiation.negotiate(creation)
        except Exception:
            undo(creation)
            raise
        abandoned.append(creation)  # a signal that was deferred may yet end the call, though peers have their domains
    abandoned.remove(creation)
    return creation


@cython.final
cdef class Creation:
    """A domain in the making."""

    def __init__(self, comm, team, spec):
        self.comm, self.team, self.number = comm, team, team.windows + 1
        if isinstance(spec, Exception):
            self.failure = spec
        else:
            self.spec = spec
        team.retain()

    cpdef exchange(self):
        """Collective: share the records. The first time, take the memory before. A rank that fails says so."""
        cdef bytearray table = bytearray(sizeof(Record) * <i64>self.team.size)
        cdef Record *record = <Record *><char *>table + <i64>self.team.rank
        try:
            if self.failure is None:
                if not self.announced:
                    take_memory(self)
                if self.memory is not None and self.plan is None:
                    register_early(self)
                describe(self, record)
        except Exception as error:
            self.failure = error
        if self.failure is not None:
            record.spec = FAILED
        record.lacks_comm = not self.team.comm
        if self.team.shm_collectives is None:
            request = self.comm.Iallgather(IN_PLACE, table)
            self.team.windows, self.announced = self.number, True
            collectives.finish(request, self.team)
        else:
            exchange_without_mpi(self, self.team.shm_collectives, record, table)
        self.peers = PeerTable(table)


cdef int exchange_without_mpi(Creation self, ShmCollectives shared, const Record *record, bytearray table) except -1:
    shared.team = WithoutCopy(self.team, self.comm) if record.lacks_comm else self.team
    shared.wait()  # after an interrupted allgather, a late rank may not have read the row that this one replaces
    if not self.announced:
        self.slot = shared.slot_for(self.team, self.number)
    self.team.windows, self.announced = self.number, True
    if not shared.allgather(<const i64 *>record, self.slot is not None, <i64 *><char *>table) and self.slot is not None:
        self.slot.vacate()
        self.slot = None
    return 0


cdef int take_memory(Creation self) except -1:
    cdef int flavor = self.spec.flavor
    view = self.spec.memory
    if flavor == ALLOCATE:
        drop_unpinned()
        block = Allocation(view.size, self.spec.alignment, for_window=True, private=True)
        view = View(block.address, block.size, block)
    if flavor != SHARED:
        self.memory = WindowMemory(view, self.team.size)
    elif self.team.rank == 0:  # the memory comes once all sizes are known
        self.offered_file = files.create()
    return 0


cdef object earlier_plan(Creation self, bint ordinary):
    selection = self.team.transports
    return selection and (<dict>selection.plans).get((self.spec.settings, ordinary, self.spec.flavor == DYNAMIC))


cdef int register_early(Creation self) except -1:
    """With the transport that such windows have used before, so that its keys can travel in the records."""
    cdef int flavor = self.spec.flavor
    plan = (flavor in (CREATE, DYNAMIC) and earlier_plan(self, True)) or earlier_plan(self, False)
    if plan is not None and plan.keyed is not None and plan.atomic_domain is None:
        self.memory.register(plan.keyed, flavor == DYNAMIC)
        self.registered = plan.keyed
    return 0


cdef int describe(Creation self, Record *record) except -1:
    spec = self.spec
    view = spec.memory if self.memory is None else self.memory.view
    record.spec = spec.digest + spec.flavor
    record.size, record.unit, record.address = view.size, spec.unit, view.address
    record.apart, record.alignment = spec.apart, spec.alignment
    if self.offered_file is not None:
        record.descriptor, record.inode = self.offered_file
    if self.memory is None:
        return 0
    record.control = self.memory.control_address
    if self.registered is not None:
        record.control_key = self.memory.registrations[CONTROL].key
        record.key = self.memory.registrations[DATA].key
        record.rdma_key = self.memory.registrations[DATA].rdma_key
    if self.memory.on_device:
        record.home = DEVICE
        if self.on_device is not None:
            record.key, record.rdma_key = self.on_device.key, self.on_device.rdma_key
    elif spec.flavor == CREATE and record.size and not segments.holds(record.address, record.size):
        record.home = PRIVATE
    return 0


cdef bint is_settled(Creation self) except -1:
    """Whether the records are all that the domain needs, but for host locks. Every rank comes to the same answer."""
    cdef PeerTable peers = self.peers
    if not peers.agreed or peers.lacks_comm or peers.any_device or self.team.may_get_shm:
        return False
    cdef int flavor = self.spec.flavor
    if flavor == SHARED or (flavor == ALLOCATE and peers.large):
        return False
    plan = self.plan = earlier_plan(self, peers.any_private or flavor == DYNAMIC)
    return plan is not None and not plan.needs_set_up and (plan.keyed is None or plan.keyed is self.registered)


cdef int abandon(Creation self) except -1:
    """Leave before the confirmation. Late peers may get the domain, so what they reach must stay for good."""
    abandoned.append(self)
    if self.slot is not None:
        self.slot.leave()
    if self.team.comm:
        collectives.Exchange(self.team, self.number, True).leave()
    else:
        collectives.leave(self.comm)
    return 0


cdef int undo(Creation self) except -1:
    self.failure = None  # its traceback leads back here, and that cycle would hold the memory
    if self.memory is not None:
        self.memory.close(self.plan and self.plan.atomic_domain, self.devices)
    if self.offered_file is not None:
        os.close(self.offered_file[0])
    if self.slot is not None:
        self.slot.vacate()
    self.team.release()
    return 0
