"""Tests of compiled callers, which all ranks run together. They stand apart because each run must compile them."""

import os
from pathlib import Path

import pytest
from support.extension import built

os.environ["NUMBA_NUM_THREADS"] = "8"
os.environ["OMP_WAIT_POLICY"] = "passive"  # there are more threads than cores


@pytest.fixture(scope="session")
def caller():
    return built(Path(__file__).with_name("caller.pyx"))
