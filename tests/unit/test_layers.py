"""Imports point down the layers, in Python and in Cython alike, and those above the transports know none of them."""

import io
import re
import tokenize
from pathlib import Path

import pytest

from osc_rdma._transports.selection import BUILT_IN

PACKAGE = Path(__file__).resolve().parents[2] / "osc_rdma"
LAYERS = [
    {"_library"},
    {"_system"},
    {"_datatypes"},
    {"_memory"},
    {"_team"},
    {"_transports"},
    {"_core"},
    {"_diagnosis"},
    {"_data"},
    {"_window"},
    {"_direct", "direct"},
    {"_launcher"},
    {"_compiled", "capi"},
    {"_numba"},
    {"__init__"},
    {"testing", "__main__"},
]
HEIGHTS = {name: height for height, layer in enumerate(LAYERS) for name in layer}
IMPORT = re.compile(r"^\s*(?:from|import|cimport) osc_rdma\b(?:\.(\w+))?", re.MULTILINE)
SOURCES = [path for path in PACKAGE.rglob("*") if path.suffix in (".py", ".pyi", ".pyx", ".pxd")]

INTERFACE = {"interface", "endpoint", "transfer", "keeper", "handlers", "python_endpoint", "plan", "selection"}
INTERFACE |= {"plugin", "adapter"}
TRANSPORT_MODULES = re.compile(r"\b_transports(?:\.(\w+)| c?import (\([^)]*|.*))")
TRANSPORT_NAME = re.compile(rf"\b({'|'.join(f'{kind.name}|{kind.__name__}' for kind in BUILT_IN)})\b")
MEMORY_KINDS = '"mpi,system"'  # the MPI standard's words for a hint, which name no transport


def part_of(path):
    return Path(path.relative_to(PACKAGE).parts[0]).stem


def code_of(source):
    """The tokens that are neither comments nor docstrings."""
    begins_statement = True
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type in (tokenize.COMMENT, tokenize.NL):
            continue
        if not (token.type == tokenize.STRING and begins_statement):
            yield token.string
        begins_statement = token.type in (tokenize.NEWLINE, tokenize.INDENT, tokenize.DEDENT)


def transports_known_to(source):
    imported = {
        name.split()[0]
        for module, names in TRANSPORT_MODULES.findall(source)
        for name in (module or names).strip("(, \n").split(",")
    }
    return (imported - INTERFACE) | set(TRANSPORT_NAME.findall(" ".join(set(code_of(source)) - {MEMORY_KINDS})))


def test_imports_point_down():
    upward = []
    for path in SOURCES:
        own = part_of(path)
        imported = {name or "__init__" for name in IMPORT.findall(path.read_text())}
        upward += [f"{path.relative_to(PACKAGE)} imports {name}" for name in imported if HEIGHTS[name] > HEIGHTS[own]]
    assert len(SOURCES) > 50
    assert upward == []


def test_nothing_above_the_transports_imports_or_names_one():
    above = [path for path in SOURCES if HEIGHTS[part_of(path)] > HEIGHTS["_transports"]]
    known = {str(path.relative_to(PACKAGE)): transports_known_to(path.read_text()) for path in above}
    known["_data/libraries.py"].remove("cuda")  # there it is PyTorch's and CuPy's word for their GPUs
    assert len(known) > 50
    assert {path: names for path, names in known.items() if names} == {}


@pytest.mark.parametrize(
    ("source", "known"),
    [
        ("from osc_rdma._transports.messages.link cimport Link", {"messages"}),
        ("from osc_rdma._transports import (\n    plan as p,\n    cross_memory,\n)", {"cross_memory"}),
        ("hints = [\n    '^shm,fifo',\n]", {"shm", "fifo"}),
        ("cdef bint uses = plan.tcp or isinstance(each, Cma)", {"tcp", "Cma"}),
        ('def f():\n    """As on `tcp`."""\n    return mpi4py.MPI  # not cma', set()),
    ],
)
def test_a_transport_is_noticed_in_code_but_not_in_prose(source, known):
    assert transports_known_to(source) == known
