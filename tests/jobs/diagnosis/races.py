"""Small programs for three ranks, each in a racy form and a correct one.

    races.py (racy | correct) [--late RANK SECONDS] [NAME...]

`@finds` has a part of the racy form's report, which must name the lines that end in `# !`. A late rank sleeps once its
window or array has been made.
"""

import contextlib
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from mpi4py import MPI
from support.reporting import finish, report
from support.windows import group_of

import osc_rdma
from osc_rdma import direct

comm = MPI.COMM_WORLD
rank = comm.rank
TARGET = 2
CONFLICT, STORE = "nothing orders them", "change under an unfinished operation"
ORIGIN, RESULT, REUSE = "origin buffer is changed", "result buffer is written", "result buffer is reused"
PROGRAMS = {}
lateness = 0.0


def finds(text):
    def register(program):
        PROGRAMS[program.__name__] = program, text
        return program

    return register


def run(name, racy):
    program, text = PROGRAMS[name]
    if rank == 0:
        report("expects:", f"{name} {text}")
    comm.Barrier()
    program(racy)


def words(*values):
    return np.array(values, "i8")


@contextlib.contextmanager
def window(ordinary=False, lock_all=False, length=64):
    """Of so many words."""
    memory = np.zeros(length, "i8")
    win = MPI.Win.Create(memory, 8, comm=comm) if ordinary else MPI.Win.Allocate(memory.nbytes, 8, comm=comm)
    if lock_all:
        win.Lock_all()
    comm.Barrier()
    time.sleep(lateness)
    yield win, np.frombuffer(win.tomemory(), "i8")
    if lock_all:
        win.Unlock_all()
    win.Free()


@contextlib.contextmanager
def global_array(*args, **kwargs):
    with osc_rdma.GlobalArray(*args, **kwargs) as array:
        time.sleep(lateness)
        yield array


@contextlib.contextmanager
def committed(datatype):
    yield datatype.Commit()
    datatype.Free()


@contextlib.contextmanager
def exposed_to_the_others(win):
    with group_of(comm, [0, 1] if rank == TARGET else [TARGET]) as others:
        win.Post(others) if rank == TARGET else win.Start(others)
        yield


# One origin


@finds(f"bytes 0..8 of rank 2, and {CONFLICT}")
def put_after_put(racy):
    with window(lock_all=True) as (win, _):
        if rank == 0:
            win.Put(words(1), TARGET)  # !
            win.Flush_local(TARGET) if racy else win.Flush(TARGET)
            win.Put(words(2), TARGET)  # !


@finds(f"bytes 8..16 of rank 2, and {CONFLICT}")
def get_after_put(racy):
    with window(ordinary=True, lock_all=True) as (win, _):
        if rank == 0:
            win.Put(words(1, 2), TARGET)  # !
            racy or win.Flush(TARGET)
            win.Get(seen := words(0), TARGET, 1)  # !
            win.Flush_local(TARGET)
            assert racy or seen == 2


@finds(CONFLICT)
def put_after_requested_get(racy):
    with window(lock_all=True) as (win, _):
        if rank == 0:
            request = win.Rget(seen := words(7), TARGET)  # !
            racy or request.Wait()
            win.Put(words(1), TARGET)  # !
            MPI.Request.Waitany([request])
            assert seen == 0


@finds(CONFLICT)
def get_after_accumulate(racy):
    with window(lock_all=True) as (win, _):
        if rank == 0:
            win.Accumulate(words(5), TARGET)  # !
            seen = words(0)
            win.Get(seen, TARGET) if racy else win.Fetch_and_op(words(0), seen, TARGET, 0, MPI.NO_OP)  # !
            win.Flush_local(TARGET)
            assert racy or seen == 5


# Several origins, in each kind of epoch


@finds(CONFLICT)
def puts_in_a_fence_epoch(racy):
    with window() as (win, _):
        win.Fence()
        if rank != TARGET:
            win.Put(words(rank), TARGET, 0 if racy else rank)  # !
        win.Fence()


@finds(CONFLICT)
def put_and_get_in_a_fence_epoch(racy):
    with window(ordinary=True) as (win, _):
        win.Fence()
        if rank == 0:
            win.Put(words(3), TARGET)  # !
        racy or win.Fence()
        if rank == 1:
            win.Get(seen := words(0), TARGET)  # !
        win.Fence()
        assert racy or rank != 1 or seen == 3


@finds(CONFLICT)
def puts_in_one_exposure_though_one_is_complete(racy):
    with window() as (win, _), exposed_to_the_others(win):
        if rank == 1:
            comm.recv(source=0)
        if rank != TARGET:
            win.Put(words(rank), TARGET, 0 if racy else rank)  # !
        win.Wait() if rank == TARGET else win.Complete()
        if rank == 0:
            comm.send(None, 1)


@finds(CONFLICT)
def puts_under_shared_locks(racy):
    with window() as (win, _):
        if rank != TARGET:
            win.Lock(TARGET, MPI.LOCK_SHARED if racy else MPI.LOCK_EXCLUSIVE)
            win.Put(words(rank), TARGET)  # !
            win.Unlock(TARGET)


@finds(CONFLICT)
def message_before_the_flush(racy):
    with window(ordinary=True, lock_all=True) as (win, _):
        if rank == 0:
            win.Put(words(4), TARGET)  # !
            racy or win.Flush(TARGET)
            comm.sendrecv(None, 1, source=1)
            comm.recv(source=1)
        elif rank == 1:
            comm.sendrecv(None, 0, source=0)
            win.Get(seen := words(0), TARGET)  # !
            win.Flush(TARGET)
            comm.send(None, 0)
            assert seen == (0 if racy else 4)  # the missing flush shows, even on one host


@finds(CONFLICT)
def atomic_flag_before_the_flush(racy):
    with window(lock_all=True) as (win, _):
        if rank == 0:
            win.Put(words(4), TARGET)  # !
            racy or win.Flush(TARGET)
            win.Accumulate(words(1), 1, 9, MPI.REPLACE)
            win.Flush(1)
        elif rank == 1:
            flag = words(0)
            while not flag:
                win.Fetch_and_op(words(0), flag, 1, 9, MPI.NO_OP)
                win.Flush(1)
            win.Put(words(0), 1, 9)  # the flag is this rank's again
            win.Put(words(5), TARGET)  # !
            win.Flush_all()
        comm.Barrier()


@finds(CONFLICT)
def file_as_a_flag(racy):
    flag = Path(comm.bcast(tempfile.mkdtemp() if rank == 0 else None), "flag")
    with window(lock_all=True) as (win, _):
        if rank == 0:
            win.Put(words(4), TARGET)  # !
            racy or win.Flush(TARGET)
            flag.touch()
        elif rank == 1:
            while not flag.exists():
                comm.Iprobe()
            win.Put(words(5), TARGET)  # !
            win.Flush(TARGET)
            flag.unlink()
            flag.parent.rmdir()
        comm.Barrier()


@finds(CONFLICT)
def notification_of_another_put(racy):
    with window(lock_all=True) as (win, _):
        win.Set_num_notify(1)
        if rank == 0:
            win.Put(words(4), TARGET)  # !
            racy or win.Flush(TARGET)
            win.Put_notify(words(1), 1)
        elif rank == 1:
            win.Wait_notify()
            win.Get(words(0), 1)
            win.Get(words(0), TARGET)  # !
            win.Flush_all()
        comm.Barrier()


@finds(CONFLICT)
def puts_in_a_dynamic_window(racy):
    win, memory = MPI.Win.Create_dynamic(comm=comm), words(0, 0)
    win.Attach(memory)
    address = comm.bcast(MPI.Get_address(memory), TARGET)
    win.Fence()
    if rank != TARGET:
        win.Put(words(rank), TARGET, address + 8 * rank * (not racy))  # !
    win.Fence()
    win.Free()


@finds(CONFLICT)
def puts_of_two_threads(racy):
    def put(win, place):
        win.Put(words(1), TARGET, place)  # !

    with window(lock_all=True) as (win, _):
        if rank == 0:
            put(win, 0)
            thread = threading.Thread(target=put, args=(win, 0 if racy else 1))
            thread.start()
            thread.join()


# Exact bytes


@finds("bytes 7..8 of rank 2")
def one_byte_in_common(racy):
    win = MPI.Win.Allocate(16, comm=comm)
    win.Fence()
    if rank != TARGET:
        win.Put(bytes(8), TARGET, rank * (8 - racy))  # !
    win.Fence()
    win.Free()


@finds("bytes 48..56 of rank 2")
def columns(racy):
    with window() as (win, _), committed(MPI.INT64_T.Create_vector(8, 1, 6 if racy and rank else 4)) as column:
        win.Fence()
        if rank != TARGET:
            win.Put(np.ones(8, "i8"), TARGET, (2 * (1 - rank) + 4 * rank * (not racy), 1, column))  # !
        win.Fence()


@finds("bytes 320..328 of rank 2")
def scattered_words(racy):
    places = [[3, 17, 40, 9], [2, 41 - racy, 18, 60], [0]][rank]
    with window(lock_all=True) as (win, _), committed(MPI.INT64_T.Create_indexed_block(1, places)) as scattered:
        if rank != TARGET:
            win.Put(np.ones(4, "i8"), TARGET, (0, 1, scattered))  # !
        comm.Barrier()


@finds(f"bytes 560000..560008 of rank 2, and {CONFLICT}")
def one_word_among_thousands(racy):
    places = np.random.default_rng(0).permutation(range(rank + 1, 1 << 17, 80)).tolist()
    places.insert(500 * rank, 70_000 + (0 if racy else 4 * rank))
    with window(lock_all=True, length=1 << 17) as (win, _):
        for place in places if rank != TARGET else ():
            win.Put(words(1), TARGET, place)  # !


@finds(CONFLICT)
def blocks_of_a_matrix(racy):
    block = MPI.INT64_T.Create_subarray([8, 8], [4, 4], [3 * rank % 6, (4 - racy) * rank % 8])
    with window(ordinary=True) as (win, _), committed(block):
        win.Fence()
        if rank != TARGET:
            win.Put(np.ones(16, "i8"), TARGET, (0, 1, block))  # !
        win.Fence()


# Atomicity


@finds(CONFLICT)
def put_among_accumulates(racy):
    with window() as (win, _):
        win.Fence()
        if rank == 0:
            win.Accumulate(words(1), TARGET)  # !
        if rank == 1:
            win.Put(words(0), TARGET) if racy else win.Accumulate(words(0), TARGET, op=MPI.REPLACE)  # !
        win.Fence()


@finds("accumulates with different elements")
def accumulates_of_different_types(racy):
    with window() as (win, _):
        win.Fence()
        win.Accumulate(np.ones(2, "f8" if racy and rank else "i8"), TARGET)  # !
        win.Fence()


@finds("accumulates with different elements")
def accumulates_out_of_step(racy):
    win = MPI.Win.Allocate(64, comm=comm)
    win.Fence()
    win.Accumulate(words(1, 1, 1), TARGET, rank * (4 if racy else 8))  # !
    win.Fence()
    win.Free()


@finds(STORE)
def accumulates_through_overlapping_windows(racy):
    memory = np.zeros(4, "i8")
    first, second = MPI.Win.Create(memory[:2], 8, comm=comm), MPI.Win.Create(memory[2 - racy :], 8, comm=comm)
    first.Fence()
    second.Fence()
    if rank == 0:
        first.Accumulate(words(1), TARGET, 1)
        second.Accumulate(words(1), TARGET, 0)  # !
    first.Fence()
    second.Fence()  # !
    first.Free()
    second.Free()


# Local buffers


@finds("passes its poison on")
def copy_of_a_result_given_to_mpi(racy):
    with window(lock_all=True) as (win, _):
        win.Get(seen := np.zeros(1), TARGET)
        racy or win.Flush(TARGET)
        comm.allreduce(2 * float(seen[0]))  # !


@finds(ORIGIN)
def origin_changed_before_the_flush(racy):
    with window(lock_all=True) as (win, _):
        win.Put(values := words(1, 2, 3), TARGET, 4 * rank)  # !
        racy or win.Flush_local(TARGET)
        values[1] = 0
        win.Flush(TARGET)  # !


@finds(ORIGIN)
def origin_changed_before_the_fence(racy):
    with window(ordinary=True) as (win, _), committed(MPI.INT64_T.Create_vector(2, 1, 2)) as ends:
        win.Fence()
        win.Accumulate([values := words(1, 2, 3), 1, ends], TARGET, (0, 2, MPI.INT64_T))  # !
        values[1 + racy] = 0
        win.Fence()  # !


@finds(ORIGIN)
def origin_changed_before_the_wait(racy):
    with window(lock_all=True) as (win, _):
        if rank == 0:
            request = win.Rput(values := words(1), TARGET)  # !
            racy or request.Wait()
            values[0] = 2
            request.Wait()  # !


@finds(RESULT)
def result_written_before_the_unlock(racy):
    with window() as (win, _):
        win.Lock(TARGET, MPI.LOCK_SHARED)
        win.Get(seen := np.ones(3), TARGET)  # !
        assert np.isnan(seen).all()  # poison
        racy or win.Flush_local_all()
        seen[1] = 5
        win.Unlock(TARGET)  # !


@finds(REUSE)
def result_reused_by_a_get(racy):
    with window(lock_all=True) as (win, _):
        win.Get(seen := words(0), 0)  # !
        racy or win.Flush(0)
        win.Get(seen, 1)  # !


@finds(REUSE)
def result_reused_by_a_put(racy):
    with window(lock_all=True) as (win, _):
        win.Fetch_and_op(words(1), ticket := words(0), TARGET)  # !
        racy or win.Flush_local(TARGET)
        win.Put(ticket, rank, 1)  # !


# The target's own stores


@finds("of rank 2")
def store_under_a_put_in_a_fence_epoch(racy):
    with window() as (win, memory):
        win.Fence()
        if rank == 0:
            win.Put(words(1, 1), TARGET)  # !
        comm.Barrier()
        if rank == TARGET:
            memory[2 - racy] = 9
        win.Fence()


@finds("of rank 2")
def store_under_a_get(racy):
    with window(ordinary=True, lock_all=True) as (win, memory):
        if rank == 0:
            win.Get(words(0), TARGET)  # !
        racy or win.Flush_all()
        comm.Barrier()
        memory[0] = rank
        comm.Barrier()


@finds("of rank 2")
def store_and_accumulate_in_an_exposure(racy):
    with window() as (win, memory), exposed_to_the_others(win):
        if rank == 0:
            win.Accumulate(words(1), TARGET)  # !
        if rank == TARGET:
            memory[1 - racy] = 9
        win.Wait() if rank == TARGET else win.Complete()


@finds("of rank 2")
def store_without_the_lock(racy):
    with window(ordinary=True) as (win, memory):
        if rank == 0:
            win.Lock(TARGET)
            win.Put(words(1, 2, 3), TARGET)  # !
            win.Unlock(TARGET)
        if rank == TARGET:
            racy or win.Lock(TARGET)
            memory[1] = 9
            racy or win.Unlock(TARGET)


@finds("of rank 2")
def get_of_memory_that_is_being_filled(racy):
    with window(lock_all=True) as (win, memory):
        memory[:] = 5
        racy or comm.Barrier()
        if rank == 0:
            win.Get(words(0), TARGET, 60)  # !
            win.Flush(TARGET)


@finds("of rank 2")
def store_after_a_long_loop_of_fences(racy):
    memory = np.zeros(1 << 20, "i8")
    win = MPI.Win.Create(memory[: None if rank == TARGET else 0], 8, comm=comm)
    for _ in range(50):
        win.Fence()
    win.Fence()
    if rank == 0:
        win.Get(words(0), TARGET)  # !
    memory[1 - racy] = 9
    win.Fence()
    win.Free()


# Plain reads


@finds(REUSE)
def result_sent_by_mpi(racy):
    with window(lock_all=True) as (win, _):
        win.Get(seen := np.zeros(3, "i4"), TARGET, (0, 3, MPI.INT32_T))  # !
        racy or win.Flush(TARGET)
        comm.Sendrecv(seen, rank, recvbuf=seen.copy())  # !


@finds("uses its memory")
def tomemory_in_the_epoch_of_a_put(racy):
    with window() as (win, _):
        win.Fence()
        if rank == 0:
            win.Put(np.ones(64), TARGET)  # !
        kept, size = win.tomemory(), len(win.tomemory())
        racy or win.Fence()
        total = np.frombuffer(win.tomemory()).sum()  # !
        win.Fence()
        assert size == len(kept) and (racy or total == 64 * (rank == TARGET))


@finds("reads its memory")
def local_read_without_a_sync(racy):
    with global_array(30) as array:
        mine = array.local
        array.accumulate(np.arange(30), 1.0)  # !
        racy or array.sync()
        total = (mine * 0.85).sum()  # !
        assert racy or np.isclose(total, 0.85 * 30)


@finds("writes its memory")
def local_write_without_a_sync(racy):
    with global_array((6, 4)) as array:
        array.local[:, 1] = rank  # !
        array[2 * TARGET, 0 if rank else 2]
        racy or array.sync()
        array[2 * TARGET, 1]  # !


# Order, by each means that gives it


@finds(CONFLICT)
def message_before_the_put(racy):
    with window(lock_all=True) as (win, _):
        if rank == 0:
            racy and comm.send(None, 1)
            win.Put(words(1), TARGET)  # !
            win.Flush(TARGET)
            racy or comm.send(None, 1)
            comm.send(None, 1)
        if rank == 1:
            comm.recv()
            win.Get(words(0), TARGET)  # !
            win.Flush(TARGET)
            comm.recv()


@finds(CONFLICT)
def chain_of_requests_through_a_third_rank(racy):
    with window(lock_all=True) as (win, _):
        if rank == 0:
            win.Put(words(1), TARGET)  # !
            win.Flush(TARGET)
            comm.Isend(words(0), 2).Wait()
        if rank == 2:
            request = comm.Irecv(words(0))
            racy or MPI.Request.Waitall([request])
            (persistent := comm.Send_init(words(0), 1)).Start()
            MPI.Request.Waitall([persistent, request])
            persistent.Free()
        if rank == 1:
            comm.Mprobe(2).Recv(words(0))
            win.Put(words(2), TARGET)  # !
            win.Flush(TARGET)


def around_two_messages(racy, tags, put):
    """Both messages have been sent before the first is taken."""
    with window(lock_all=True) as (win, _), contextlib.ExitStack() as cleanup:
        cleanup.callback((own := comm.Dup()).Free)
        if rank == 0:
            own.send(None, 1, 5)
            put(win)
            own.send(None, 1, 5)
        if rank == 1:
            requests = [own.irecv(source=0, tag=tag) for tag in tags]
            time.sleep(0.05)
            requests[0 if racy else 1].wait()
            put(win)
            MPI.Request.waitall(requests)


@finds(CONFLICT)
def first_of_two_posted_receives(racy):
    around_two_messages(racy, (5, 5), lambda win: win.Put(words(1), TARGET) or win.Flush(TARGET))  # !


@finds(CONFLICT)
def first_of_two_posted_receives_of_any_tag(racy):
    around_two_messages(racy, [MPI.ANY_TAG] * 2, lambda win: win.Put(words(1), TARGET) or win.Flush(TARGET))  # !


@finds(CONFLICT)
def broadcast_from_the_wrong_root(racy):
    with window(lock_all=True) as (win, _):
        if rank == 0:
            win.Put(words(1), TARGET)  # !
            win.Flush(TARGET)
        comm.bcast(None, root=int(racy))
        if rank == 1:
            win.Get(words(0), TARGET)  # !
            win.Flush(TARGET)


@finds(CONFLICT)
def barrier_of_other_ranks(racy):
    pair = comm.Split(rank == (1 if racy else 2))
    with window(lock_all=True) as (win, _):
        if rank == 0:
            win.Put(words(1), TARGET)  # !
            win.Flush(TARGET)
        pair.Ibarrier().Wait()
        if rank == 1:
            win.Get(words(0), TARGET)  # !
            win.Flush(TARGET)
    pair.Free()


@finds(CONFLICT)
def barrier_of_more_ranks_than_the_array_has(racy):
    pair = comm.Split(rank == TARGET)
    with global_array(2, comm=pair) as array:
        if rank == 0:
            array[1] = 1  # !
        request = comm.Ibarrier()
        racy or request.Wait()
        if rank == 1:
            array[1]  # !
        request.Wait()
    pair.Free()


@finds(CONFLICT)
def synchronous_send_orders_its_receiver_first(racy):
    with window(lock_all=True) as (win, _):
        if rank == 0:
            win.Put(words(1), TARGET)  # !
            win.Flush(TARGET)
            comm.recv()
        if rank == 1:
            comm.send(None, 0) if racy else comm.ssend(None, 0)
            win.Get(words(0), TARGET)  # !
            win.Flush(TARGET)


@finds(CONFLICT)
def flag_in_the_flush_of_its_data(racy):
    with window(lock_all=True) as (win, _):
        if rank == 0:
            win.Put(np.ones(4), TARGET)  # !
            racy or win.Flush(TARGET)
            win.Accumulate(words(1), TARGET, 9)
            win.Flush(TARGET)
        if rank == 1:
            flag = words(0)
            while not flag:
                win.Fetch_and_op(words(0), flag, TARGET, 9, MPI.NO_OP)
                win.Flush(TARGET)
            win.Get(np.zeros(4), TARGET)  # !
            win.Flush(TARGET)


@finds(CONFLICT)
def flag_that_is_polled_in_memory(racy):
    with window(lock_all=True) as (win, memory):
        if rank == 0:
            win.Put(words(4), TARGET)  # !
            racy or win.Flush(TARGET)
            win.Put(words(1), 1)
            win.Flush(1)
        if rank == 1:
            while not memory[0]:
                comm.Iprobe()
            win.Get(words(0), TARGET)  # !
            win.Flush(TARGET)
        comm.Barrier()


@finds(CONFLICT)
def key_of_a_dict_as_a_flag(racy):
    with osc_rdma.GlobalDict() as flags, global_array(3) as array:
        if rank == 0:
            pending = array.put_async(TARGET, 1.0)  # !
            racy or pending.wait()
            flags["done"] = True
        if rank == 1:
            while "done" not in flags:
                pass
            array[TARGET]  # !
        comm.Barrier()


@finds(CONFLICT)
def update_of_ghosts_orders_neighbours(racy):
    with global_array(6, ghosts=1) as array:
        if rank == 0:
            array[5] = 1  # !
        racy or array.update_ghosts()
        if rank == 1:
            array[5]  # !


# Assertions and epochs


@finds("MODE_NOCHECK is false: two ranks may hold the lock of rank 2")
def unchecked_lock_beside_a_holder(racy):
    with window() as (win, _):
        if rank == 0:
            win.Lock(TARGET, MPI.LOCK_EXCLUSIVE if racy else MPI.LOCK_SHARED)  # !
        comm.Barrier()
        if rank == 1:
            win.Lock(TARGET, MPI.LOCK_SHARED, MPI.MODE_NOCHECK)  # !
        comm.Barrier()
        if rank != TARGET:
            win.Unlock(TARGET)


@finds("MODE_NOCHECK is false: two ranks may hold")
def unchecked_lock_of_all_beside_a_holder(racy):
    with window() as (win, _):
        if rank == 0:
            win.Lock_all(MPI.MODE_NOCHECK)  # !
            win.Get(words(0), TARGET)
            racy or win.Unlock_all()
        comm.Barrier()
        if rank == 1:
            win.Lock(TARGET)  # !
            win.Unlock(TARGET)
        comm.Barrier()
        if rank == 0 and racy:
            win.Unlock_all()


@finds("nothing orders a Post before its Start")
def unchecked_start_before_the_post(racy):
    with window() as (win, _), group_of(comm, [TARGET - rank]) as other:
        if rank == TARGET:
            win.Post(other, MPI.MODE_NOCHECK)  # !
        racy or comm.Barrier()
        if rank == 0:
            win.Start(other, MPI.MODE_NOCHECK)  # !
            win.Complete()
        if rank == TARGET:
            win.Wait()


@finds("MODE_NOPUT is false")
def put_after_noput(racy):
    with window() as (win, _):
        win.Fence(MPI.MODE_NOPUT)  # !
        win.Put(words(1), TARGET, rank) if racy else win.Get(words(0), TARGET)  # !
        win.Fence()


@finds("MODE_NOPRECEDE is false")
def put_before_noprecede(racy):
    with window() as (win, _):
        win.Fence(MPI.MODE_NOPRECEDE)
        win.Put(words(1), TARGET, rank)  # !
        win.Fence(MPI.MODE_NOPRECEDE * racy)  # !


@finds("a lock has ended that of the last Fence")
def put_after_fence_lock_and_unlock(racy):
    with window() as (win, _):
        win.Fence()
        win.Lock(rank)  # !
        win.Unlock(rank)
        racy or win.Fence()
        win.Put(words(1), TARGET, rank)  # !
        win.Fence()


# Arrays, and transfers without windows


@finds(CONFLICT)
def read_and_write_of_an_element(racy):
    with global_array(6, int) as array, contextlib.nullcontext() if racy else array.lock():
        if rank == 0:
            array[4] = 1  # !
        if rank == 1:
            assert array[3:5][1] in (0, 1)  # !


@finds(CONFLICT)
def scattered_writes_to_an_array(racy):
    with global_array(30, int) as array:
        array[[rank, 10 + rank, 29 - rank * (not racy), rank]] = 1  # !


@finds(CONFLICT)
def polling_an_array(racy):
    with global_array(3, int) as array:
        if rank == 0:
            array[TARGET] = 1  # !
        elif racy:
            while not array[TARGET]:  # !
                pass
        else:
            array.wait_until(TARGET, bool)


@finds(CONFLICT)
def forgotten_sync_in_an_iteration(racy):
    with global_array(12) as old, global_array(12) as new:
        for _ in range(4):
            new.accumulate([rank, 11 - rank], old[[4, 5]])  # !
            racy or new.sync()
            shares = new[new.local_slice]  # !
            comm.Barrier()
            old[old.local_slice] = shares
            old.sync()


@finds(CONFLICT)
def missing_wait(racy):
    with global_array((3, 1000)) as array:
        if rank == 0:
            pending = array.put_async(TARGET, 1.0)  # !
            racy or pending.wait()
        comm.Barrier()
        if rank == 1:
            array[TARGET]  # !
        comm.Barrier()


@finds(CONFLICT)
def missing_wait_for_the_end_of_a_large_put(racy):
    """The call itself waits for all the rest."""
    with global_array((1, 2_200_000)) as array:
        if rank == 0:
            pending = array.put_async(0, np.ones(2_200_000))  # !
            racy or pending.wait()
        comm.Barrier()
        if rank == 1:
            array[0, -1]  # !
        comm.Barrier()


@finds(CONFLICT)
def missing_flush_of_a_put_too_large_to_hold_back(racy):
    win = MPI.Win.Allocate(8 * 2_200_000 * (rank == TARGET), 8, comm=comm)
    win.Lock_all()
    time.sleep(lateness)
    if rank == 0:
        win.Put(np.ones(2_200_000), TARGET)  # !
        racy or win.Flush(TARGET)
    comm.Barrier()
    if rank == 1:
        win.Get(np.empty(1), TARGET, 7)  # !
        win.Flush(TARGET)
    comm.Barrier()
    win.Unlock_all()
    win.Free()


@finds(CONFLICT)
def barrier_within_a_batch(racy):
    with global_array(3) as array:
        with array.batch():
            if rank == 0:
                array[TARGET] = 1  # !
            racy and comm.Barrier()
        racy or comm.Barrier()
        if rank == 1:
            array[TARGET]  # !


@finds(CONFLICT)
def row_without_its_lock(racy):
    with global_array(300) as array:
        with contextlib.nullcontext() if racy and rank else array.lock(250):
            if rank != TARGET:
                array[250] = rank  # !


@finds(CONFLICT)
def race_that_is_not_marked(racy):
    with global_array(3) as array, contextlib.nullcontext() if racy else osc_rdma.intended_race():
        array[TARGET] = rank  # !
        racy or np.asarray(array.local).fill(7)


@finds(CONFLICT)
def direct_puts(racy):
    with direct.Context() as context, context.expose(bytearray(8)) as exposure:
        theirs = comm.bcast(exposure.descriptor, TARGET)
        if rank == 0:
            context.put_async(theirs, b"abcd")  # !
            racy or context.fence()
            context.put_async(theirs, b"efgh", 2)  # !
        context.quiet()
        comm.Barrier()


@finds(ORIGIN)
def direct_source_changed(racy):
    with direct.Context() as context, context.expose(bytearray(8)) as exposure:
        theirs = comm.bcast(exposure.descriptor, TARGET)
        if rank == 0:
            transfer = context.put_async(theirs, source := bytearray(b"abcd"))  # !
            racy or transfer.wait()
            source[0] = 0
            transfer.wait()  # !
        comm.Barrier()


if __name__ == "__main__":
    names = sys.argv[2:]
    if names[:1] == ["--late"]:
        lateness, names = float(names[2]) * (rank == int(names[1])), names[3:]
    for name in names or PROGRAMS:
        run(name, sys.argv[1] == "racy")
    finish()
