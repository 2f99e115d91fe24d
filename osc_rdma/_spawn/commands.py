"""Put the launcher into a command line that starts Python. Any other command stays exactly as it is."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from osc_rdma._system import executables

_PYTHON = re.compile(r"python[\d.]*[dmt]*")
_FLAGS = re.compile(r"-([bBdEiIOPqRsSuv]*)(?:([WXcm])(.*))?", re.DOTALL)
_MAKES_WINDOW = re.compile(r"p?mpi_win_(create|allocate)(_dynamic|_shared)?(_c|_cptr|_f08\w*)?_*", re.IGNORECASE)
_HARMLESS_KEYS = {"path", "wdir", "soft"}  # any other may give the child another host or environment
_PROBE_SECONDS = 20

# These run in any Python, however old. Each is one short line, which is all that some process managers pass on.
_HAS_PACKAGE = (
    "sys.version_info>=(3,10) and all(map(__import__('importlib.util').util.find_spec,"
    "['numpy','mpi4py','osc_rdma','osc_rdma._system.wait']))"
)
_PROBE = f"import sys;print('osc_rdma: %s'%({_HAS_PACKAGE}))"
_START = (
    f"import os,runpy,sys;{_HAS_PACKAGE} or os.execv(sys.executable,[sys.executable]+{{flags!a}}+sys.argv[1:]);"
    "sys.path[0]=sys.path[0] or os.getcwd();sys.argv[1:1]={options!a};runpy._run_module_as_main('osc_rdma')"
)


class Child(NamedTuple):
    words: list[str] | None = None  # its new command line; None: as before
    why_native: str | None = None  # if it is certain to make native windows


class _Python(NamedTuple):
    """A command line, in its parts."""

    interpreter: list[str]  # with any `env` before it
    flags: list[str]
    program: list[str]  # a script, `-m` or `-c`, and all that follows


class _Place(NamedTuple):
    """Where a command is looked for."""

    cwd: str
    folders: list[str]

    def find(self, command: str) -> str | None:
        return executables.find(command, self.folders, self.cwd)


def plan(words: list[str], info: Mapping[str, str], options: Sequence[str]) -> Child:
    """How to spawn `words` with this `info`. `options` are for the launcher."""
    path_key = info["path"].split(os.pathsep) if "path" in info else []
    place = _Place(os.path.abspath(info.get("wdir", "")), [*path_key, *os.get_exec_path(), ""])
    is_like_here = _HARMLESS_KEYS.issuperset(info)
    python = _parse(words, place)
    if python is None:
        is_native = is_like_here and _makes_native_windows(place.find(words[0]))
        return Child(why_native=f"runs the compiled program {words[0]}" if is_native else None)
    if python.program[:2] == ["-m", "osc_rdma"]:
        program = [*python.program[:2], *options, *python.program[2:]]
        return Child([*python.interpreter, *python.flags, *program] if options else None)
    if is_like_here and not _is_this_python(python):
        has_package = _probe(python, place)
        if has_package is None:
            return Child()
        if not has_package:
            reason = f"runs {python.interpreter[-1]}, which cannot import osc_rdma"
            return Child(why_native=None if _brings_package(python, place) else reason)
    # The child looks once more, since its host and its environment may differ from ours.
    start = _START.format(flags=python.flags, options=list(options))
    return Child([*python.interpreter, *python.flags, "-c", start, *python.program])


def _parse(words: list[str], place: _Place, may_be_script: bool = True) -> _Python | None:
    command, name = words[0], os.path.basename(words[0])
    if _PYTHON.fullmatch(name) or command == sys.executable:
        return _parse_python(words)
    if name == "env":
        return _parse_env(words, place, may_be_script)
    path = place.find(command)
    if path is None:
        return None
    if interpreter := executables.shebang(path):
        return _parse([*interpreter, path, *words[1:]], place, False) if may_be_script else None
    return _parse_python(words) if _PYTHON.fullmatch(os.path.basename(os.path.realpath(path))) else None


def _parse_env(words: list[str], place: _Place, may_be_script: bool) -> _Python | None:
    prefix, rest = words[:1], words[1:]
    folders = os.get_exec_path()
    while rest and (rest[0].startswith("-") or "=" in rest[0]):
        word = rest.pop(0)
        if word.startswith("-S"):
            text = rest.pop(0) if word == "-S" and rest else word[2:]
            if re.search(r"""[$\\#'"]""", text):  # `env` has a syntax of its own
                return None
            rest[:0] = shlex.split(text)
        elif word in ("-u", "--unset") and rest:
            prefix += [word, rest.pop(0)]
        elif word.startswith("-") and not word.startswith(("-u", "--unset=")) and word not in ("-i", "--"):
            return None
        else:
            prefix.append(word)
            if word.startswith("PATH="):
                folders = word.removeprefix("PATH=").split(os.pathsep)
    python = _parse(rest, _Place(place.cwd, folders), may_be_script) if rest else None
    return python and python._replace(interpreter=prefix + python.interpreter)


def _parse_python(words: list[str]) -> _Python | None:
    """None if there is no program, or a flag that the launcher can't honour."""
    flags: list[str] = []
    rest = words[1:]
    while rest and rest[0].startswith("-") and rest[0] != "-":
        word = rest.pop(0)
        if word == "--":
            return _Python(words[:1], flags, rest) if rest and not rest[0].startswith("-") else None
        if word == "--check-hash-based-pycs" and rest:
            flags += [word, rest.pop(0)]
            continue
        match = _FLAGS.fullmatch(word)
        if not match:
            return None
        switches, option, value = match.groups()
        if switches:
            flags.append(f"-{switches}")
        if option:
            if not (value or rest):
                return None
            pair = [f"-{option}", value or rest.pop(0)]
            if option in "cm":
                return _Python(words[:1], flags, pair + rest)
            flags += pair
    return _Python(words[:1], flags, rest) if rest else None


def _is_this_python(python: _Python) -> bool:
    changes_path = any(re.fullmatch(r"-\w*[EIPsS]\w*", flag) for flag in python.flags)
    return python.interpreter == [sys.executable] and not changes_path


def _probe(python: _Python, place: _Place) -> bool | None:
    """Whether the interpreter has osc_rdma. None: it does not answer as a Python would."""
    command = [place.find(python.interpreter[0]) or python.interpreter[0], *python.interpreter[1:]]
    try:
        answer = subprocess.run(
            [*command, *python.flags, "-c", _PROBE],
            cwd=place.cwd,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PROBE_SECONDS,
            check=False,
        ).stdout
    except subprocess.TimeoutExpired:  # a slow file system; the child will find out for itself
        return True
    except (OSError, ValueError):
        return None
    match = re.search(rb"osc_rdma: (True|False)", answer)
    return None if match is None else match[1] == b"True"


def _brings_package(python: _Python, place: _Place) -> bool:
    """A script can import what lies beside it."""
    script = os.path.realpath(os.path.join(place.cwd, python.program[0]))
    return not python.program[0].startswith("-") and os.path.isdir(os.path.join(os.path.dirname(script), "osc_rdma"))


def _makes_native_windows(path: str | None) -> bool:
    symbols = executables.imported_symbols(path) if path else set()
    embeds_python = any(symbol.startswith("Py_") for symbol in symbols)
    return not embeds_python and any(map(_MAKES_WINDOW.fullmatch, symbols))
