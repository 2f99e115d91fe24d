"""Puts plug-ins where a job finds them."""

import os
import shutil
import sys

from support.launch import TESTS, run, run_program


def search_path(folder):
    return os.pathsep.join(filter(None, [str(folder), str(TESTS), os.environ.get("PYTHONPATH")]))


def installed(project, scratch):
    """Install a copy of the project in a scratch folder, and return the path that has it."""
    source, target = shutil.copytree(project, scratch / "plugin"), scratch / "site"
    options = ("--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check", "--target", target)
    assert run([sys.executable, "-m", "pip", "install", *options, source]).status == 0
    return search_path(target)


def transports_used(**settings):
    """By the windows of a job of two ranks."""
    first, second = run_program("transports_used", 2, **settings).reports("transports:")
    assert set(first.split()) == set(second.split())
    return set(first.split())
