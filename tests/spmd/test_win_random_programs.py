"""Random programs give the results of a sequential model.

OSC_RDMA_TEST_OPERATIONS sets the total over all ranks, and OSC_RDMA_TEST_SEED replays a run.
"""

import os
import secrets

import numpy as np
import pytest
from support.random_program import RandomProgram
from support.windows import FLAVORS, WORLD, expose

OPERATIONS = int(os.environ.get("OSC_RDMA_TEST_OPERATIONS", "0"))
OPERATIONS_PER_PROGRAM = 4000


@pytest.mark.time_limit(120 + OPERATIONS / 50)
def test_random_programs_agree_with_the_model():
    seed = WORLD.bcast(int(os.environ.get("OSC_RDMA_TEST_SEED") or secrets.randbits(31)))
    with expose("create", np.zeros(1)) as w:
        operations = OPERATIONS or w.scaled(3000, 240)
    replay = f"OSC_RDMA_TEST_SEED={seed} OSC_RDMA_TEST_OPERATIONS={operations} on {WORLD.size} ranks"
    print(f"replay with {replay}")  # shown with any failure, and at once under -s
    programs = max(len(FLAVORS), operations // OPERATIONS_PER_PROGRAM)
    for number in range(programs):
        RandomProgram(seed + number).run(-(-operations // programs))
