"""These tests need a CUDA driver. tests/jobs/gpu/test_job_gpu.py runs them on the stand-in, and on a real one."""

import sys

import pytest
from support import gpu
from support.windows import WORLD


@pytest.fixture(scope="session", autouse=True)
def device():
    gpu.use_device(WORLD.rank)
    sys.modules["cupy"] = gpu.cupy
