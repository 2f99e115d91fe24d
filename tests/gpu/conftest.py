"""These tests need a CUDA driver. tests/jobs/gpu/test_job_gpu.py runs them on the stand-in, and on a real one."""

import pytest
from support.gpu import use_device
from support.windows import WORLD


@pytest.fixture(scope="session", autouse=True)
def device():
    use_device(WORLD.rank)
