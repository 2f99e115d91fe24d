"""Windows of `MPI.Win` among processes of which only some run under the launcher, or only some know that."""

import socket
import sys

from mpi4py import MPI
from spawned import exchange
from support.scenarios import play

WORLD, SELF, PYTHON = MPI.COMM_WORLD, MPI.COMM_SELF, sys.executable
IS_LAUNCHED = hasattr(MPI.Win, "stats")


def stop_waiting(comm):
    """After the barrier, a process that has not said that it is launched isn't."""
    comm.Barrier()
    if "osc_rdma" in sys.modules:
        from osc_rdma._system import roll_call

        roll_call.PATIENCE = 0


def ours_among(comm, color):
    """Whether the window of those that have this process's color is osc_rdma's."""
    part = comm.Split(color, -comm.rank)
    is_ours = exchange(part)
    part.Free()
    return is_ours


def commands():
    for comm in (SELF, WORLD):
        comm.Set_errhandler(MPI.ERRORS_ARE_FATAL)
    stop_waiting(WORLD)
    assert not exchange(WORLD)
    assert ours_among(WORLD, IS_LAUNCHED) == IS_LAUNCHED
    assert WORLD.Get_errhandler() == SELF.Get_errhandler() == MPI.ERRORS_ARE_FATAL


def late():
    """The last rank installs only after the others have given it up. They must all stay of that opinion."""
    import osc_rdma

    if WORLD.rank < 2:
        osc_rdma.install()
    stop_waiting(WORLD)
    assert not exchange(WORLD)
    osc_rdma.install()
    assert not ours_among(WORLD, 0)


def key_on_some():
    import osc_rdma

    osc_rdma.install()
    WORLD.Barrier()
    for asking in ([0], [2], [0, 1, 2], []):
        info = MPI.Info.Create({"osc_rdma_native": str(WORLD.rank in asking).lower()})
        for win in (MPI.Win.Allocate(8, 1, info, WORLD), osc_rdma.Win.Create_dynamic(info, WORLD)):
            assert (win._core is None) == bool(asking)
            win.Free()
        info.Free()


def with_relatives(link, is_child, how):
    both = link.Merge(is_child)
    assert not exchange(both)
    if how == "named":
        import osc_rdma

        osc_rdma.GlobalArray(4, comm=both).free()
        win = osc_rdma.Win.Allocate(8, comm=both)
        win.Set_num_notify(1)
        win.Free()
    both.Free()
    link.Disconnect()


def child(how):
    with_relatives(MPI.Comm.Get_parent(), True, how)


def hidden():
    """Children whose Python the parent can't see. The last runs under the launcher all the same."""
    for runner, how in (("mpi4py", "plain"), ("osc_rdma", "named")):
        arguments = ["-c", 'exec "$@"', "sh", PYTHON, "-m", runner, __file__, "child", how]
        with_relatives(SELF.Spawn("/bin/sh", arguments), False, how)


def native_parent():
    with_relatives(SELF.Spawn(PYTHON, ["-m", "osc_rdma", __file__, "child", "plain"]), False, "plain")


def families():
    """Two parents spawn a child, whose command only the second knows. The first spawns another alone."""
    info = MPI.Info.Create({"unknown": "key"})
    command = (PYTHON, [__file__, "first_child"]) if WORLD.rank else ("ignored", [])
    link = WORLD.Spawn(*command, info=info, root=1)
    family = link.Merge(False)
    assert exchange(family)
    port = family.bcast(MPI.Open_port() if family.rank == 0 else None)
    if family.rank == 0:
        other = SELF.Spawn(PYTHON, [__file__, "second_child"])
        other.send(port, 0)
    meet_cousins(family.Accept(port), False)
    if family.rank == 0:
        other.Disconnect()
    assert ours_among(family, 0)
    family.Free()
    link.Disconnect()


def first_child():
    link = MPI.Comm.Get_parent()
    family = link.Merge(True)
    assert exchange(family)
    meet_cousins(family.Accept(family.bcast(None)), False)
    assert ours_among(family, 0)
    family.Free()
    link.Disconnect()


def second_child():
    link = MPI.Comm.Get_parent()
    meet_cousins(SELF.Connect(link.recv()), True)
    link.Disconnect()


def meet_cousins(link, is_second):
    everyone = link.Merge(is_second)
    assert not exchange(everyone)
    assert ours_among(everyone, everyone.rank < 2) == (everyone.rank < 2)
    everyone.Free()
    link.Disconnect()


def rejoined():
    """A child that is met again can't be told from a stranger that has been given its identity."""
    from osc_rdma._system import roll_call

    parent = MPI.Comm.Get_parent()
    link = parent or SELF.Spawn(PYTHON, [__file__, "rejoined"])
    for roll_call.REUSES_IDENTITIES in (False, True):
        if parent:
            connection = socket.create_connection(link.recv())
        else:
            with socket.create_server(("127.0.0.1", 0)) as server:
                link.send(server.getsockname(), 0)
                connection = server.accept()[0]
        with connection:
            joined = MPI.Comm.Join(connection.fileno())
        both = joined.Merge(bool(parent))
        assert exchange(both) != roll_call.REUSES_IDENTITIES
        both.Free()
        joined.Disconnect()
    link.Disconnect()


play(commands, late, key_on_some, child, hidden, native_parent, families, first_child, second_child, rejoined)
