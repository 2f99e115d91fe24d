"""Nothing needs a kernel newer than RHEL 8's Linux 4.18."""

import pytest
from support.launch import assert_finished_or_skip, run_program


@pytest.mark.parametrize("transports", ["shm,cma,fifo", "shm,tcp"])
def test_windows_work_without_what_is_newer_than_linux_4_18(transports):
    outcome = run_program("old_kernel", 2, OSC_RDMA_TRANSPORTS=transports, OSC_RDMA_REQUESTS="overlap")
    assert_finished_or_skip(outcome)
