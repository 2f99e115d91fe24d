"""`python -m osc_rdma`: run an unchanged MPI program on osc_rdma's windows."""

from __future__ import annotations

import builtins
import os
import pkgutil
import runpy
import sys
import types
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from typing import NoReturn

import osc_rdma
from osc_rdma._launcher.install import launcher_options
from osc_rdma._system import defaults
from osc_rdma._system.missing import naming_missing_mpi

_USAGE = """\
usage: python -m osc_rdma [options] (script | -m module | -c code | -) [args]
       python -m osc_rdma (--info | --version | --help)

  --share-numpy     allocate NumPy arrays in memory that the ranks of a host can map
  --torchrun        set the variables that torchrun would, for a script that uses torch.distributed
  --check           report races and false assertions, and end the job at a deadlock
  --profile[=FILE]  show calls, bytes and waiting time by line and by peer; and write a trace for Perfetto
  --info            under mpiexec: show the transport for each peer, and why others are ruled out"""


def main(arguments: list[str]) -> None:
    as_torchrun = False
    while arguments and arguments[0].startswith("-") and arguments[0] != "-" and arguments[0][1] not in "mc":
        option = arguments.pop(0)
        if option in ("--share-numpy", "--check"):
            launcher_options.append(option)
        elif option == "--torchrun":
            as_torchrun = True
        elif option.partition("=")[0] == "--profile":
            path = option.partition("=")[2]
            defaults.profile = path and os.path.abspath(path)
        elif option.startswith("--spawn="):  # from the parent's `Spawn`
            defaults.spawn = option.partition("=")[2]
        elif option in ("-h", "--help", "--version"):
            return print(f"osc_rdma {osc_rdma.__version__}" if option == "--version" else _USAGE)
        elif option == "--info":
            with naming_missing_mpi():
                from osc_rdma._launcher.info import report

            return report(osc_rdma.__version__)
        else:
            _refuse(f"unknown option {option}")
    if arguments and arguments[0][:2] in ("-m", "-c") and arguments[0][2:]:
        arguments[:1] = arguments[0][:2], arguments[0][2:]
    if arguments in ([], ["-m"], ["-c"]):
        _refuse("no program to run")
    if not arguments[0].startswith("-") and not os.path.exists(arguments[0]):
        _refuse(f"can't open file {arguments[0]!r}")

    if "--check" in launcher_options:
        os.environ["OSC_RDMA_CHECK"] = "1"
    if as_torchrun:  # before `install`, which then imports NumPy
        with naming_missing_mpi():
            from osc_rdma._launcher.torchrun import set_environment

        set_environment()
    osc_rdma.install()
    if "--share-numpy" in launcher_options:
        from osc_rdma._memory import numpy_allocator

        numpy_allocator.use()
    try:
        _run(arguments)
    except BaseException as error:
        from mpi4py.run import set_abort_status

        if not isinstance(error, SystemExit) or error.code:
            defaults.profile = None
        set_abort_status(error if isinstance(error, (SystemExit, KeyboardInterrupt)) else 1)
        raise


def _refuse(problem: str) -> NoReturn:
    print(f"osc_rdma: {problem}\n{_USAGE}", file=sys.stderr)
    sys.exit(2)


def _run(arguments: list[str]) -> None:
    """As Python would: the program's module is `__main__` for good, also for its threads and exit handlers."""
    first, program = arguments[0], types.ModuleType("__main__")
    vars(program).update(__builtins__=builtins, __annotations__={})
    sys.modules["__main__"] = program
    sys.argv[:] = [first, *arguments[2:]] if first in ("-m", "-c") else arguments
    if first == "-m":
        return runpy._run_module_as_main(arguments[1])  # type: ignore[attr-defined,no-any-return]
    if first in ("-c", "-"):
        _search_first("")
        source, name = (arguments[1], "<string>") if first == "-c" else (sys.stdin.read(), "<stdin>")
        return exec(compile(source, name, "exec", dont_inherit=True), vars(program))
    path = os.path.abspath(first)
    if pkgutil.get_importer(path) is not None:  # a folder or an archive
        _search_first(path)
        return runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined,no-any-return]
    _search_first(os.path.dirname(os.path.realpath(path)))
    loader = (SourcelessFileLoader if path.endswith(".pyc") else SourceFileLoader)("__main__", path)
    vars(program).update(__file__=path, __cached__=None, __loader__=loader)
    if isinstance(loader, SourcelessFileLoader):
        return loader.exec_module(program)
    exec(loader.source_to_code(loader.get_data(path), path), vars(program))


def _search_first(folder: str) -> None:
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = folder


if __name__ == "__main__":
    main(sys.argv[1:])
