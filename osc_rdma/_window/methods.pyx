"""The methods of `Win` that run once an operation, as C method descriptors of that very class.

That is the cheapest call that CPython has. `Win` can't be a Cython class: its base's layout is known only at run time.
"""

import sys

cimport cython
from cpython.buffer cimport PyObject_GetBuffer
from cpython.object cimport PyTypeObject
from cpython.ref cimport PyObject

from osc_rdma._core.flush cimport flush
from osc_rdma._core.target cimport Peer
from osc_rdma._memory.device.foreign cimport DeviceBuffer
from osc_rdma._system.atomics cimport fence, i64
from osc_rdma._system.package_lock cimport FREE_THREADED, package_lock
from osc_rdma._system.wait cimport is_time_to_look, look_at_clock
from osc_rdma._transports.endpoint cimport Completion, new_completion
from osc_rdma._transports.transfer cimport ACCUMULATE, GET, PUT, Kind
from osc_rdma._window cimport operations
from osc_rdma._window.arguments cimport hold_memory
from osc_rdma._window.epochs cimport Epochs, may_flush
from osc_rdma._window.operations cimport Call, accumulate_mapped, move_mapped
from osc_rdma._window.requests.request cimport complete_flushed, finished_request, request_for

from mpi4py import MPI

from osc_rdma._system.errors import Error

cdef extern from *:
    """
    #include <structmember.h>

    /* A C method can't carry data, so each has an entry of its own that names its row of the table. */
    static PyObject *(*osc_dispatch)(int, PyObject *, PyObject *const *, Py_ssize_t, PyObject *);
    #define OSC_EACH(X) X(0) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9) X(10) X(11) X(12) X(13) X(14) X(15) \\
        X(16) X(17) X(18) X(19) X(20) X(21) X(22) X(23) X(24) X(25) X(26) X(27) X(28) X(29) X(30) X(31)
    #define OSC_ENTRY(i) \\
        static PyObject *osc_entry_##i(PyObject *self, PyObject *const *a, Py_ssize_t n, PyObject *k) \\
        { return osc_dispatch(i, self, a, n, k); }
    #define OSC_DEFINITION(i) {NULL, (PyCFunction)(void (*)(void))osc_entry_##i, METH_FASTCALL | METH_KEYWORDS, NULL},
    OSC_EACH(OSC_ENTRY)
    static PyMethodDef osc_definitions[] = {OSC_EACH(OSC_DEFINITION)};

    static PyObject *osc_descriptor(PyObject *type, int i, const char *name, const char *doc) {
        osc_definitions[i].ml_name = name;
        osc_definitions[i].ml_doc = doc;
        return PyDescr_NewMethod((PyTypeObject *)type, &osc_definitions[i]);
    }
    #define osc_raise_pending() (-1)
    #define osc_slot_offset(descriptor) (((PyMemberDescrObject *)(descriptor))->d_member->offset)
    #define osc_set_getbuffer(type, function) (((PyTypeObject *)(type))->tp_as_buffer->bf_getbuffer = (function))
    """
    PyObject *(*osc_dispatch)(int, PyObject *, PyObject *const *, Py_ssize_t, PyObject *) noexcept
    int raise_pending "osc_raise_pending"() except -1
    object descriptor "osc_descriptor"(object type, int index, const char *name, const char *doc)
    Py_ssize_t slot_offset "osc_slot_offset"(object descriptor)
    void set_getbuffer "osc_set_getbuffer"(object type, int (*function)(object, Py_buffer *, int) except -1)

cdef enum:
    MOST_METHODS = 32
    MOST_PARAMETERS = 5

ctypedef PyObject **Arguments  # always MOST_PARAMETERS of them; those left out are null
ctypedef object (*Body)(Epochs, Arguments)
ctypedef PyObject *(*RawBody)(PyObject *, Arguments) noexcept
ctypedef PyObject *(*Detour)(int, PyObject *, Arguments) noexcept
ctypedef int (*Binder)(int, PyObject *const *, Py_ssize_t, PyObject *, Arguments) noexcept


cdef struct Method:
    Body body
    Py_ssize_t required, most


cdef Method[MOST_METHODS] methods
cdef list names = [], parameters = [], texts = []
cdef Py_ssize_t core_offset = 0
cdef int LOCK_EXCLUSIVE = MPI.LOCK_EXCLUSIVE
cdef object FIRST = 0  # notification counter


cdef PyObject *dispatch_locked(int index, PyObject *win, PyObject *const *given, Py_ssize_t count,
                               PyObject *keywords) noexcept:
    with cython.critical_section(package_lock):
        return dispatch(index, win, given, count, keywords)


cdef PyObject *dispatch(int index, PyObject *win, PyObject *const *given, Py_ssize_t count,
                        PyObject *keywords) noexcept:
    # Results and errors pass as in C, by a new reference or null: even an idle `try` would cost a tenth of a put.
    cdef (PyObject *)[MOST_PARAMETERS] values
    cdef const Method *method = &methods[index]
    cdef PyObject *core = (<PyObject **>(<char *>win + core_offset))[0]
    cdef Py_ssize_t position
    for position in range(MOST_PARAMETERS):
        values[position] = given[position] if position < count else NULL
    if keywords or not method.required <= count <= method.most:
        if (<Binder>bind)(index, given, count, keywords, values):
            return NULL
    if core == NULL or core.ob_type != <PyTypeObject *>Epochs or (<Epochs>core).domain.closed is not None:
        return (<Detour>elsewhere)(index, win, values)
    if is_time_to_look((<Epochs>core).domain.team):
        return (<Detour>after_progress)(index, win, values)
    cdef PyObject *result = (<RawBody>method.body)(core, values)
    return result if result else (<Detour>failed)(index, win, values)


cdef object after_progress(int index, object win, Arguments values):
    """Any call may be a turn of a polling loop. Progress comes first: an interrupt in it leaves nothing half done."""
    cdef Epochs window = (<Epochs>(<PyObject **>(<char *><PyObject *>win + core_offset))[0])
    try:
        look_at_clock(window.domain.team, window.domain.has_own_atomics)
        if window.domain.closed is None:  # other threads may have run
            return methods[index].body(window, values)
    except MPI.Exception as error:
        return win._failed(names[index], error)
    return elsewhere(index, win, values)


cdef object elsewhere(int index, object win, Arguments values):
    cdef Py_ssize_t position
    given = {name: <object>values[position] for position, name in enumerate(parameters[index]) if values[position]}
    return win._elsewhere(names[index], given)


cdef object failed(int index, object win, Arguments values):
    try:
        raise_pending()
    except MPI.Exception as error:
        return win._failed(names[index], error)


cdef inline Py_ssize_t position_of(keyword, tuple known) except -2:
    """A keyword that stands in a program's source is interned, like those that are known."""
    cdef Py_ssize_t position
    for position in range(len(known)):
        if known[position] is keyword:
            return position
    return known.index(keyword) if keyword in known else -1


cdef int bind(int index, PyObject *const *given, Py_ssize_t count, PyObject *keywords, Arguments values) except -1:
    cdef tuple known = parameters[index]
    cdef Py_ssize_t number, position
    if count > len(known):
        raise TypeError(f"{names[index]}() takes at most {len(known)} positional arguments ({count} given)")
    for number, keyword in enumerate(<tuple>keywords if keywords else ()):
        position = position_of(keyword, known)
        if position < 0:
            raise TypeError(f"{names[index]}() got an unexpected keyword argument {keyword!r}")
        if values[position]:
            raise TypeError(f"{names[index]}() got multiple values for argument {keyword!r}")
        values[position] = given[count + number]
    for position in range(methods[index].required):
        if not values[position]:
            raise TypeError(f"{names[index]}() is missing the argument {known[position]!r}")
    return 0


cdef inline int integer(PyObject *value, int default) except? -1:
    return <int><object>value if value else default


cdef inline Call move_call(Arguments given) noexcept:
    return Call(origin=given[0], compare=NULL, result=NULL, rank=given[1], target=given[2], op=NULL,
                notification=NULL, completion=NULL)


cdef inline Call accumulate_call(Arguments given) noexcept:
    return Call(origin=given[0], compare=NULL, result=NULL, rank=given[1], target=given[2], op=given[3],
                notification=NULL, completion=NULL)


cdef inline Call fetch_call(Arguments given) noexcept:
    return Call(origin=given[0], compare=NULL, result=given[1], rank=given[2], target=given[3], op=given[4],
                notification=NULL, completion=NULL)


cdef object put(Epochs window, Arguments given):
    cdef Call call = move_call(given)
    if not move_mapped(window, PUT, &call):
        operations.put_or_get(window, PUT, &call)


cdef object get(Epochs window, Arguments given):
    cdef Call call = move_call(given)
    if not move_mapped(window, GET, &call):
        operations.put_or_get(window, GET, &call)


cdef inline object with_request(Epochs window, Kind kind, Call call):
    if accumulate_mapped(window, &call, False) if kind == ACCUMULATE else move_mapped(window, kind, &call):
        return finished_request(window.domain)
    cdef Completion completion = new_completion(True, window.domain)
    call.completion = <PyObject *>completion
    if kind == ACCUMULATE:
        operations.accumulate(window, &call)
    else:
        operations.put_or_get(window, kind, &call)
    return request_for(window.domain, <object>call.rank, completion, window.overlaps)


cdef object rput(Epochs window, Arguments given):
    return with_request(window, PUT, move_call(given))


cdef object rget(Epochs window, Arguments given):
    return with_request(window, GET, move_call(given))


cdef object raccumulate(Epochs window, Arguments given):
    return with_request(window, ACCUMULATE, accumulate_call(given))


cdef object rget_accumulate(Epochs window, Arguments given):
    return with_request(window, ACCUMULATE, fetch_call(given))


cdef object put_notify(Epochs window, Arguments given):
    cdef Call call = move_call(given)
    call.notification = given[3] if given[3] else <PyObject *>FIRST
    operations.put_or_get(window, PUT, &call)


cdef object get_notify(Epochs window, Arguments given):
    cdef Call call = move_call(given)
    call.notification = given[3] if given[3] else <PyObject *>FIRST
    operations.put_or_get(window, GET, &call)


cdef object accumulate(Epochs window, Arguments given):
    cdef Call call = accumulate_call(given)
    if not accumulate_mapped(window, &call, False):
        operations.accumulate(window, &call)


cdef object get_accumulate(Epochs window, Arguments given):
    cdef Call call = fetch_call(given)
    if not accumulate_mapped(window, &call, False):
        operations.accumulate(window, &call)


cdef object fetch_and_op(Epochs window, Arguments given):
    cdef Call call = fetch_call(given)
    if not accumulate_mapped(window, &call, True):
        operations.single_element(window, &call)


cdef object compare_and_swap(Epochs window, Arguments given):
    cdef Call call = Call(origin=given[0], compare=given[1], result=given[2], rank=given[3], target=given[4], op=NULL,
                          notification=NULL, completion=NULL)
    if not accumulate_mapped(window, &call, True):
        operations.single_element(window, &call)


cdef inline int after_flush(Epochs window, int rank=-1) except -1:
    return complete_flushed(window.domain, rank) if window.domain.requests else 0


cdef inline int flush_one(Epochs window, int rank, bint local) except -1:
    peer = window.domain.table[rank] if 0 <= rank < window.size else None
    if peer is not None and may_flush(window, &(<Peer>peer).target):
        flush(&(<Peer>peer).target, local, True)
    else:
        window.flush_peer(rank, local)
    return after_flush(window, rank)


cdef object flush_remote(Epochs window, Arguments given):
    flush_one(window, <object>given[0], False)


cdef object flush_local(Epochs window, Arguments given):
    flush_one(window, <object>given[0], True)


cdef object flush_all(Epochs window, Arguments given):
    window.flush_all(False)
    after_flush(window)


cdef object flush_local_all(Epochs window, Arguments given):
    window.flush_all(True)
    after_flush(window)


cdef object sync(Epochs window, Arguments given):
    window.publish()
    fence()
    if window.domain.observer is not None:
        window.domain.observer.note("synced")


cdef object lock(Epochs window, Arguments given):
    window.lock(<object>given[0], integer(given[1], LOCK_EXCLUSIVE), integer(given[2], 0))


cdef object unlock(Epochs window, Arguments given):
    window.unlock(<object>given[0])
    after_flush(window, <object>given[0])


cdef object lock_all(Epochs window, Arguments given):
    window.lock_all(integer(given[0], 0))


cdef object unlock_all(Epochs window, Arguments given):
    window.unlock_all()
    after_flush(window)


cdef object fence_(Epochs window, Arguments given):
    window.fence(integer(given[0], 0))


cdef object post(Epochs window, Arguments given):
    window.post(<object>given[0], integer(given[1], 0))


cdef object start(Epochs window, Arguments given):
    window.start(<object>given[0], integer(given[1], 0))


cdef object complete(Epochs window, Arguments given):
    window.complete()
    after_flush(window)


cdef object wait(Epochs window, Arguments given):
    return window.test(True)


cdef object test(Epochs window, Arguments given):
    return window.test(False)


cdef inline object dynamic_memory(Epochs window, PyObject *memory, i64 *address, i64 *size):
    owner = hold_memory(<object>memory, address, size)
    if window.attachments is None:
        raise Error(MPI.ERR_RMA_FLAVOR, "the window is not dynamic")
    return owner


cdef object attach(Epochs window, Arguments given):
    cdef i64 address, size
    owner = dynamic_memory(window, given[0], &address, &size)
    if type(owner) is DeviceBuffer:
        (<DeviceBuffer>owner).wait_for_kernels(window.domain.team)
    window.attachments.attach(address, address, size, owner)
    window.note_producer(owner)


cdef object detach(Epochs window, Arguments given):
    cdef i64 address, size
    dynamic_memory(window, given[0], &address, &size)
    window.attachments.detach(address, size)
    window.forget_producer(address)


cdef object get_notify_value(Epochs window, Arguments given):
    return window.counters().value_of(integer(given[0], 0), False)


cdef object reset_notify_value(Epochs window, Arguments given):
    return window.counters().value_of(integer(given[0], 0), True)


cdef object wait_notify(Epochs window, Arguments given):
    cdef i64 value = 1
    if given[1]:
        value = <object>given[1]
    if given[2] and <object>given[2] is not None:
        return window.counters().wait_in_stream(integer(given[0], 0), value, <object>given[2])
    return window.counters().wait_for(integer(given[0], 0), value)


cdef int get_buffer(object win, Py_buffer *view, int flags) except -1:
    return PyObject_GetBuffer(win._export(), view, flags)


cdef int add(object cls, str name, str signature, Body body, str doc) except -1:
    cdef int index = len(names)
    if index == MOST_METHODS:
        raise OverflowError("the table of methods is full: extend MOST_METHODS and OSC_EACH")
    declared = signature.split(", ") if signature else []
    methods[index] = Method(body, sum(["=" not in each for each in declared]), len(declared))
    names.append(name)
    parameters.append(tuple([sys.intern(each.partition("=")[0]) for each in declared]))
    texts.append((name.encode(), f"{name}({', '.join(['$self', *declared])})\n--\n\n{doc}".encode()))
    setattr(cls, name, descriptor(cls, index, texts[index][0], texts[index][1]))
    return 0


def repeat_in(subclass):
    """Give a subclass descriptors of its own. CPython's quickest call is for instances of a descriptor's very class."""
    for index, name in enumerate(names):
        setattr(subclass, name, descriptor(subclass, index, texts[index][0], texts[index][1]))


def install(cls):
    """Give the class, once, its compiled methods and its buffer. It has a slot `_core`, for its `Epochs`."""
    global core_offset, osc_dispatch
    core_offset, osc_dispatch = slot_offset(cls._core), dispatch_locked if FREE_THREADED else dispatch
    set_getbuffer(cls, get_buffer)
    moves, fetches = "origin, target_rank, target=None", "origin, result, target_rank, target=None, op=..."
    add(cls, "Put", moves, put, "Write to the target's window.")
    add(cls, "Get", moves, get, "Read from the target's window.")
    add(cls, "Accumulate", f"{moves}, op=...", accumulate, "Combine into the target's window, each element atomically.")
    add(cls, "Get_accumulate", fetches, get_accumulate, "Accumulate, and fetch the old values.")
    add(cls, "Fetch_and_op", "origin, result, target_rank, target_disp=0, op=...", fetch_and_op,
        "Accumulate one element, and fetch its old value.")
    add(cls, "Compare_and_swap", "origin, compare, result, target_rank, target_disp=0", compare_and_swap,
        "Replace one element if it equals `compare`, and fetch its old value.")
    add(cls, "Rput", moves, rput, "`Put`, with a request for its local completion.")
    add(cls, "Rget", moves, rget, "`Get`, with a request for its local completion.")
    add(cls, "Raccumulate", f"{moves}, op=...", raccumulate, "`Accumulate`, with a request for its local completion.")
    add(cls, "Rget_accumulate", fetches, rget_accumulate, "`Get_accumulate`, with a request for its result.")
    add(cls, "Flush", "rank", flush_remote, "Complete the operations on one target.")
    add(cls, "Flush_local", "rank", flush_local, "Complete the operations on one target, at the origin.")
    add(cls, "Flush_all", "", flush_all, "Complete the operations on all targets.")
    add(cls, "Flush_local_all", "", flush_local_all, "Complete the operations on all targets, at the origin.")
    add(cls, "Sync", "", sync, "Order this process's loads and stores on window memory.")
    add(cls, "Lock", f"rank, lock_type={LOCK_EXCLUSIVE}, assertion=0", lock, "Open an epoch, once the lock is held.")
    add(cls, "Unlock", "rank", unlock, "Complete the operations on the target, and release its lock.")
    add(cls, "Lock_all", "assertion=0", lock_all, "Open an epoch with a shared lock on all ranks.")
    add(cls, "Unlock_all", "", unlock_all, "Complete all operations, and end the epoch of `Lock_all`.")
    add(cls, "Fence", "assertion=0", fence_, "Collective: complete all operations, and synchronise.")
    add(cls, "Post", "group, assertion=0", post, "Open an exposure epoch.")
    add(cls, "Start", "group, assertion=0", start, "Open an access epoch, once the targets have posted.")
    add(cls, "Complete", "", complete, "End the access epoch of `Start`.")
    add(cls, "Wait", "", wait, "End the exposure epoch of `Post`, once its origins have completed.")
    add(cls, "Test", "", test, "Like `Wait` if the origins have completed; otherwise return False.")
    add(cls, "Attach", "memory", attach, "Expose a buffer in a dynamic window.")
    add(cls, "Detach", "memory", detach, "End an `Attach`, once no transfer touches the buffer.")
    notifies = f"{moves}, notification_idx=0"
    add(cls, "Put_notify", notifies, put_notify, "`Put`, and add 1 to a counter of the target once the data is there.")
    add(cls, "Get_notify", notifies, get_notify, "`Get`, and add 1 to a counter of the target once the data is read.")
    add(cls, "Get_notify_value", "notification_idx=0", get_notify_value, "The value of a counter of this rank.")
    add(cls, "Reset_notify_value", "notification_idx=0", reset_notify_value, "Zero a counter, and return its value.")
    add(cls, "Wait_notify", "notification_idx=0, value=1, stream=None", wait_notify,
        "Return a counter's value once it is `value` or more; or at once, and make a CUDA stream wait for that.")
