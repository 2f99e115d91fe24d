"""Programs that were written for the first release keep working.

`released/` has its examples, its plug-in and the samples of its manual, unchanged from commit 740f706.
"""

import pytest
from support.launch import TESTS, run_python
from support.plugins import installed

RELEASED = TESTS / "released"


@pytest.mark.parametrize("program", sorted(str(path.relative_to(RELEASED)) for path in RELEASED.glob("*/*.py")))
def test_a_released_program_runs(program):
    assert run_python(2, "-m", "mpi4py", RELEASED / program).status == 0


def test_the_released_plugin_carries_a_released_example(tmp_path):
    settings = {"PYTHONPATH": installed(RELEASED / "examples" / "plugin", tmp_path), "OSC_RDMA_TRANSPORTS": "unix"}
    assert run_python(2, "-m", "mpi4py", RELEASED / "examples" / "pipeline.py", **settings).status == 0
