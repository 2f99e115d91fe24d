"""Unchanged programs that spawn Python in every way, and programs that aren't Python."""

import os
import sys
from pathlib import Path

import spawned
from mpi4py import MPI
from mpi4py.futures import MPIPoolExecutor
from support.scenarios import play

CHILD, SELF = spawned.__file__, MPI.COMM_SELF


def meet(children, step=None):
    descriptions = children.gather(None, MPI.ROOT)
    both = children.Merge(False)
    if step:
        step(both)
    both.Free()
    children.Disconnect()
    return descriptions


def our_window(both):
    assert spawned.exchange(both)


def native_window(both):
    from osc_rdma._system import roll_call

    roll_call.PATIENCE = 0
    assert not spawned.exchange(both)


def script(path, first_line):
    path.write_text(f"#!{first_line}\n{Path(CHILD).read_text()}")
    path.chmod(0o755)
    return path


def natively():
    assert meet(SELF.Spawn(sys.executable, [CHILD]))[0]["class"] == "mpi4py"


def forms(kind, folder):
    """Each child is as the native method would have started it, but for its windows."""
    folder, python = Path(folder), sys.executable
    worker = script(folder / "worker", f"{python} -B")
    interpreters = [
        (python, [CHILD, "two words", "-m"], {}),
        (python, ["-Wignore", "-Bm", "spawned"], {"wdir": str(folder)}),
        (os.path.basename(python), ["-c", "import runpy;runpy.run_module('spawned',run_name='__main__')"], {}),
        ("env", ["UNUSED=1", python, CHILD], {}),
    ]
    scripts = [
        (script(folder / "by_env", f"/usr/bin/env {os.path.basename(python)}"), [], {}),
        (worker.name, [], {"path": str(folder)}),
        ("./worker", [], {"wdir": str(folder)}),
    ]
    for command, arguments, keys in interpreters if kind == "interpreters" else scripts:
        info = MPI.Info.Create(keys)
        (ours,) = meet(SELF.Spawn(command, [*arguments, "window"], info=info), our_window)
        if "path" not in keys:  # which not every MPI honours
            (native,) = meet(MPI.Intracomm.Spawn.__wrapped__(SELF, command, [*arguments, "none"], info=info))
            assert ours == native | {"class": "osc_rdma", "arguments": [*native["arguments"][:-1], "window"]}
        assert ours["class"] == "osc_rdma"
        assert dict(info.items()) == keys
        info.Free()


def several(shares):
    arguments = [[CHILD, "window"], ["-m", "osc_rdma", CHILD, "window"]]
    descriptions = meet(SELF.Spawn_multiple([sys.executable] * 2, arguments), our_window)
    descriptions += meet(SELF.Spawn(sys.executable, CHILD))
    with MPIPoolExecutor(1, main=False) as pool:
        descriptions.append(pool.submit(spawned.describe).result())
    assert [(each["class"], each["shares"]) for each in descriptions] == [("osc_rdma", shares == "True")] * 4


def without_package(python):
    children = SELF.Spawn_multiple([sys.executable, python], [[CHILD, "window"], ["-E", CHILD, "window"]])
    launched, plain = meet(children, native_window)
    assert (launched["class"], plain["class"], plain["arguments"]) == ("osc_rdma", "mpi4py", ["window"])


play(natively, forms, several, without_package)
