"""Put the launcher into a command line that starts Python. Any other command stays exactly as it is."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence

_PYTHON = re.compile(r"python[\d.]*[dmt]*")
_FLAGS = re.compile(r"-([bBdEiIOPqRsSuv]*)(?:([WXcm])(.*))?", re.DOTALL)
_LONGEST_SHEBANG = 256
_PROBE_SECONDS = 20
# A command line: the interpreter, with any `env` before it; its flags; and a script, `-m` or `-c`, with all the rest.
_Python = tuple[list[str], list[str], list[str]]

# This runs in any Python, however old, and one without the package runs the program natively. It is one short line,
# which is all that some process managers pass on.
_START = (
    "import os,runpy,sys;sys.version_info>=(3,10) and all(map(__import__('importlib.util').util.find_spec,"
    "['numpy','mpi4py','osc_rdma','osc_rdma._system.wait']))"
    " or os.execv(sys.executable,[sys.executable]+{flags!a}+sys.argv[1:]);"
    "sys.path[0]=sys.path[0] or os.getcwd();sys.argv[1:1]={options!a};runpy._run_module_as_main('osc_rdma')"
)


def with_launcher(words: list[str], info: Mapping[str, str], options: Sequence[str]) -> list[str] | None:
    """What to spawn with this `info` in place of `words`; None if that is no Python. `options` are for the launcher."""
    path_key = info["path"].split(os.pathsep) if "path" in info else []
    python = _parse(words, os.path.abspath(info.get("wdir", "")), [*path_key, *os.get_exec_path(), ""], True)
    if python is None:
        return None
    interpreter, flags, program = python
    if program[:2] == ["-m", "osc_rdma"]:
        return [*interpreter, *flags, *program[:2], *options, *program[2:]]
    return [*interpreter, *flags, "-c", _START.format(flags=flags, options=list(options)), *program]


def _shebang(path: str) -> list[str]:
    """The words that Linux puts before a script's path: an interpreter and at most one argument. Empty if no script."""
    try:
        with open(path, "rb") as file:
            line = file.readline(_LONGEST_SHEBANG)
    except OSError:
        return []
    return os.fsdecode(line[2:]).strip(" \t\n").split(maxsplit=1) if line.startswith(b"#!") else []


def _runs_python(script: str, cwd: str) -> bool:
    """Whether it passes its arguments on to an interpreter, as pyenv's `python` does."""
    command = [script, "-c", "print('osc'+'_rdma')"]
    try:
        output = subprocess.check_output(
            command, cwd=cwd, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=_PROBE_SECONDS
        )
    except (OSError, subprocess.SubprocessError):
        return False
    return b"osc_rdma" in output


def _parse(words: list[str], cwd: str, folders: list[str], may_be_script: bool) -> _Python | None:
    """`folders` are where the command is looked for."""
    command, name = words[0], os.path.basename(words[0])
    if name == "env":
        return _parse_env(words, cwd, may_be_script)
    candidates = [os.path.join(cwd, folder, command) for folder in ([""] if os.sep in command else folders)]
    path = next(filter(shutil.which, candidates), None)
    if _PYTHON.fullmatch(name) or command == sys.executable:
        return None if path and _shebang(path) and not _runs_python(path, cwd) else _parse_python(words)
    if path is None:
        return None
    if interpreter := _shebang(path):
        return _parse([*interpreter, path, *words[1:]], cwd, folders, False) if may_be_script else None
    return _parse_python(words) if _PYTHON.fullmatch(os.path.basename(os.path.realpath(path))) else None


def _parse_env(words: list[str], cwd: str, may_be_script: bool) -> _Python | None:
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
    python = _parse(rest, cwd, folders, may_be_script) if rest else None
    return python and (prefix + python[0], *python[1:])


def _parse_python(words: list[str]) -> _Python | None:
    """None if there is no program, or a flag that the launcher can't honour."""
    flags: list[str] = []
    rest = words[1:]
    while rest and rest[0].startswith("-") and rest[0] != "-":
        word = rest.pop(0)
        if word == "--":
            return (words[:1], flags, rest) if rest and not rest[0].startswith("-") else None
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
                return words[:1], flags, pair + rest
            flags += pair
    return (words[:1], flags, rest) if rest else None
