"""The thread that runs calls to this rank's shard, on transports that can only put and get: `mpi` and plug-ins.

A call is three MPI messages: an envelope, the request and the answer. The thread never takes the GIL, which the program
may hold while it waits for the caller, as mpi4py does in its first `allreduce`.
It runs until all ranks have freed the shards, or have begun to finalise MPI.
"""

import contextlib
import functools

cimport cython
from libc.errno cimport EFBIG, ENOMEM
from libc.stdint cimport INT32_MAX
from libc.stdlib cimport free
from posix.unistd cimport usleep

from osc_rdma._memory cimport segments
from osc_rdma._memory.hash_table cimport Table
from osc_rdma._memory.table_format cimport Bytes, Outcome, extend
from osc_rdma._system.atomics cimport acquire, i64, release
from osc_rdma._system.mpi_library cimport required
from osc_rdma._system.threads cimport start_thread

from mpi4py import MPI

from osc_rdma._system import shutdown
from osc_rdma._system.errors import Error
from osc_rdma._system.limits import refusal
from osc_rdma._system.signals import Deferral
from osc_rdma._system.wait import until
from osc_rdma._team.team import private_copy

cdef enum:
    ENVELOPE = 0  # its tag. Requests take the next so many in turn, and their answers those above
    TAGS = 16383
    SHORTEST_REST = 10  # microseconds
    LONGEST_REST = 2000


cdef struct Envelope:
    i64 rank, tag, size


# A handle fits a size_t in every MPI, and a status these words.
ctypedef i64[16] Status
ctypedef int (*Iprobe)(int source, int tag, size_t comm, int *flag, void *status) noexcept nogil
ctypedef int (*Recv)(void *data, int count, size_t type, int source, int tag, size_t comm, void *status) noexcept nogil
ctypedef int (*Send)(const void *data, int count, size_t type, int rank, int tag, size_t comm) noexcept nogil
ctypedef int (*Barrier)(size_t comm) noexcept nogil
ctypedef int (*CreateKeyval)(void *copy, void *delete, int *keyval, void *state) noexcept nogil
ctypedef int (*FreeKeyval)(int *keyval) noexcept nogil
ctypedef int (*SetAttr)(size_t comm, int keyval, void *value) noexcept nogil

cdef Iprobe iprobe = <Iprobe>required("MPI_Iprobe")
cdef Recv receive = <Recv>required("MPI_Recv")
cdef Send send = <Send>required("MPI_Send")
cdef Barrier barrier = <Barrier>required("MPI_Barrier")
cdef CreateKeyval create_keyval = <CreateKeyval>required("MPI_Comm_create_keyval")
cdef FreeKeyval free_keyval = <FreeKeyval>required("MPI_Comm_free_keyval")
cdef SetAttr set_attr = <SetAttr>required("MPI_Comm_set_attr")
cdef size_t WORD = MPI.INT64_T.handle
cdef int ANY_SOURCE = MPI.ANY_SOURCE


@cython.final
@cython.no_gc
cdef class Service:
    """Making and freeing it are collective. It must live until then, or for good."""

    cdef object team, comm, keyval
    cdef Table table
    cdef size_t handle
    cdef i64 calls, is_running, is_stopping

    def __init__(self, team, comm):
        self.team, self.comm = team, private_copy(comm)
        self.handle = self.comm.handle

    def start(self, Table table not None):
        cdef int keyval = 0, error
        if not self.team.threaded:
            raise Error(MPI.ERR_UNSUPPORTED_OPERATION, "on this transport, dicts and task pools need THREAD_MULTIPLE")
        self.table, self.is_running = table, True
        if error := start_thread("osc_rdma shard", run, <void *>self):
            self.is_running = False
            raise refusal(error, "start a thread")
        if not MPI.Is_initialized():  # a program that has only sessions has no COMM_SELF
            return shutdown.register(self.stop, at_exit=True)
        # mpi4py's own callbacks don't run at exit, when MPI is finalised after the interpreter.
        if create_keyval(<void *>copy_nothing, <void *>finalise, &keyval, NULL):
            raise Error(MPI.ERR_KEYVAL, "MPI has no more keys for attributes")
        set_attr(MPI.COMM_SELF.handle, keyval, <void *>self)
        self.keyval = keyval

    def ask(self, int rank, bytes request):
        """Signals wait meanwhile, since the owner's thread can't go on until its answer is taken."""
        self.calls += 1
        cdef Envelope envelope = Envelope(self.team.rank, 1 + self.calls % TAGS, len(request))
        comm, status, words = self.comm, MPI.Status(), MPI.INT64_T
        with Deferral():
            sends = [comm.Isend([(<char *>&envelope)[:sizeof(Envelope)], words], rank, ENVELOPE),
                     comm.Isend([request, words], rank, envelope.tag)]
            until(functools.partial(comm.Iprobe, rank, envelope.tag + TAGS, status), self.team, rank)
            try:
                answer = bytearray(8 * status.Get_count(words))
            except MemoryError:  # it must be taken all the same
                with contextlib.suppress(MPI.Exception):
                    comm.Recv([None, words], rank, envelope.tag + TAGS)
                raise Error(MPI.ERR_NO_MEM, f"no memory for the answer of rank {rank}") from None
            comm.Recv([answer, words], rank, envelope.tag + TAGS)
            MPI.Request.Waitall(sends)
        return answer

    def stop(self):
        with nogil:
            stop(self)

    def free(self):
        """When all ranks have made their last call."""
        cdef int keyval = self.keyval or 0
        self.stop()
        shutdown.unregister(self.stop)
        if self.keyval is not None:
            MPI.COMM_SELF.Delete_attr(self.keyval)
            free_keyval(&keyval)
        self.comm.Free()
        self.table = None


cdef void stop(Service self) noexcept nogil:
    release(&self.is_stopping, True)
    while acquire(&self.is_running) and not segments.forked:
        usleep(SHORTEST_REST)


cdef int copy_nothing(size_t comm, int keyval, void *state, void *value, void *copy, int *is_copied) noexcept nogil:
    is_copied[0] = False
    return 0


cdef int finalise(size_t comm, int keyval, void *service, void *state) noexcept nogil:
    """Other ranks may still be calling."""
    if acquire(&(<Service>service).is_running) and not segments.forked:
        barrier((<Service>service).handle)
        stop(<Service>service)
    return 0


cdef void *run(void *service) noexcept nogil:
    cdef Status status
    cdef int has_come = False, rest = SHORTEST_REST
    while not acquire(&(<Service>service).is_stopping):
        iprobe(ANY_SOURCE, ENVELOPE, (<Service>service).handle, &has_come, status)
        if has_come:
            serve((<Service>service).table, (<Service>service).handle)
        else:
            usleep(rest)
        rest = SHORTEST_REST if has_come else min(rest + rest // 8, <int>LONGEST_REST)
    release(&(<Service>service).is_running, False)  # the service may be gone from here on
    return NULL


cdef void serve(Table table, size_t comm) noexcept nogil:
    cdef Status status
    cdef Envelope envelope
    cdef Bytes request = Bytes(NULL, 0, 0), answer = Bytes(NULL, 0, 0)
    cdef Outcome refused = Outcome(sizeof(Outcome), ENOMEM, 0, 0, 0)
    receive(&envelope, sizeof(Envelope) // 8, WORD, ANY_SOURCE, ENVELOPE, comm, status)
    cdef bint has_room = extend(&request, envelope.size) != NULL and extend(&answer, sizeof(Outcome)) != NULL
    receive(request.data, request.size // 8, WORD, envelope.rank, envelope.tag, comm, status)
    while has_room and not table.attempt(&request, &answer):
        usleep(SHORTEST_REST)
    if has_room and answer.size // 8 <= INT32_MAX:
        send(answer.data, answer.size // 8, WORD, envelope.rank, envelope.tag + TAGS, comm)
    else:
        refused.error = EFBIG if has_room else ENOMEM
        send(&refused, sizeof(Outcome) // 8, WORD, envelope.rank, envelope.tag + TAGS, comm)
    free(request.data)
    free(answer.data)
