"""Imports point down the layers, in Python and in Cython alike."""

import re
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[2] / "osc_rdma"
LAYERS = [
    {"_system"},
    {"_datatypes"},
    {"_memory"},
    {"_team"},
    {"_transports"},
    {"_core"},
    {"_window"},
    {"_array", "_direct", "direct", "_install", "_info", "_spawn"},
    {"__init__"},
    {"testing", "__main__"},
]
HEIGHTS = {name: height for height, layer in enumerate(LAYERS) for name in layer}
IMPORT = re.compile(r"^\s*(?:from|import|cimport) osc_rdma\b(?:\.(\w+))?", re.MULTILINE)


def test_imports_point_down():
    sources = [path for path in PACKAGE.rglob("*") if path.suffix in (".py", ".pyi", ".pyx", ".pxd")]
    upward = []
    for path in sources:
        own = Path(path.relative_to(PACKAGE).parts[0]).stem
        imported = {name or "__init__" for name in IMPORT.findall(path.read_text())}
        upward += [f"{path.relative_to(PACKAGE)} imports {name}" for name in imported if HEIGHTS[name] > HEIGHTS[own]]
    assert len(sources) > 50
    assert upward == []
