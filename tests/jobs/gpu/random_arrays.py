"""The random tests of indexing, atomics and ghosts, on another library's memory. pytest runs this on all ranks."""

import pytest
from spmd import test_array_random as random_tests
from support import blocks
from support.libraries import Disguised


@pytest.mark.parametrize("name", [name for name in vars(random_tests) if name.startswith("test_")])
def test_as_on_numpys_memory(name, monkeypatch):
    monkeypatch.setattr(blocks, "GlobalArray", Disguised)
    getattr(random_tests, name)()
