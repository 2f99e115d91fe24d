"""The examples, and every Python block of the README and the manual, run as they are written."""

import re

import pytest
from support.launch import TESTS, run_python

ROOT = TESTS.parent
EXAMPLES = sorted(path.name for path in (ROOT / "examples").glob("*.py"))
BLOCKS = {
    f"{page.name}-{number}": code
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))
}


@pytest.mark.parametrize("block", BLOCKS)
def test_a_sample_runs(block):
    assert run_python(2, "-m", "mpi4py", "-c", BLOCKS[block]).status == 0


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_gets_the_answer_of_serial_numpy(example):
    assert run_python(3, "-m", "mpi4py", ROOT / "examples" / example).status == 0
