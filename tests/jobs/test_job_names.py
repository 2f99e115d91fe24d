"""A program's folder is first on `sys.path`, in its job and in pytest, so its name must hide no module."""

import sys
from importlib.machinery import PathFinder
from pathlib import Path

from support.launch import JOBS


def test_no_program_or_folder_has_the_name_of_a_module():
    programs = [path.stem for path in JOBS.glob("*/*.py") if path.stem != "conftest"]
    folders = {path.parent.name for path in JOBS.glob("*/*.py")}
    elsewhere = [entry for entry in sys.path if not Path(entry).resolve().is_relative_to(JOBS)]

    def is_module(name):
        spec = PathFinder.find_spec(name, elsewhere)
        return name in sys.stdlib_module_names or bool(spec and spec.origin)  # a plain folder has no origin

    assert [name for name in (*programs, *folders) if is_module(name)] == []
    assert len(set(programs)) == len(programs)
