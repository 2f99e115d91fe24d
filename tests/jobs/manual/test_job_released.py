"""The examples, the plug-in and the manual's samples of the last release keep working, and its files open."""

import io
import os
import runpy
import subprocess
import tarfile

import numpy as np
import pytest
from support.launch import TESTS, run_python
from support.manual import current_samples, samples_in
from support.plugins import installed

RELEASE = "60808fa"
LOADING = """
import sys, numpy as np, osc_rdma
for path in sys.argv[1:]:
    with osc_rdma.GlobalArray.load(path + ".npy") as a:
        whole = np.load(path + ".npz")["whole"]
        np.testing.assert_array_equal(a[:], whole.astype(whole.dtype.newbyteorder("=")), strict=True)
"""


def released_files():
    command = ["git", "archive", RELEASE, "README.md", "docs/*.md", "examples", "osc_rdma/_array/npy.py"]
    archive = subprocess.run(command, cwd=TESTS.parent, capture_output=True, check=bool(os.environ.get("CI")))
    if archive.returncode:
        pytest.skip(f"needs a clone that has commit {RELEASE}", allow_module_level=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        return {each.name: files.extractfile(each).read().decode() for each in files if each.isfile()}


FILES = released_files()
SAMPLES = samples_in({name: text for name, text in FILES.items() if name.endswith(".md")})
EXAMPLES = [name for name in FILES if os.path.dirname(name) == "examples"]
# `test_job_manual.py` gives each of these texts a fresh job, so here they may share one.
CURRENT = {*current_samples().values(), *(path.read_text() for path in TESTS.parent.glob("examples/*.py"))}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def assert_runs(shared, path):
    outcome = shared.run_file(path, 2) if path.read_text() in CURRENT else run_python(2, "-m", "mpi4py", path)
    assert outcome.status == 0


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_released_sample_runs(shared, sample, tmp_path):
    (tmp_path / "sample.py").write_text(SAMPLES[sample])
    assert_runs(shared, tmp_path / "sample.py")


@pytest.mark.parametrize("example", EXAMPLES)
def test_a_released_example_runs(shared, release, example):
    assert_runs(shared, release / example)


def test_the_released_plugin_carries_a_released_example(release, tmp_path):
    settings = {"PYTHONPATH": installed(release / "examples" / "plugin", tmp_path), "OSC_RDMA_TRANSPORTS": "unix"}
    assert run_python(2, "-m", "mpi4py", release / "examples" / "pipeline.py", **settings).status == 0


def test_files_load_as_the_release_wrote_them(release, tmp_path):
    """Its `save` wrote the header of its `encode`, and then the elements in C order."""
    encode = runpy.run_path(release / "osc_rdma" / "_array" / "npy.py")["encode"]
    cube = np.arange(5 * 7 * 3).reshape(5, 7, 3)
    wholes = [cube, cube.astype(">f4"), cube[:0], cube[0].astype("M8[s]"), np.ones(9, [("é", "i1"), ("b", "U2")])]
    for number, whole in enumerate(wholes):
        (tmp_path / f"{number}.npy").write_bytes(encode(whole.shape, whole.dtype) + whole.tobytes())
        np.savez(tmp_path / f"{number}.npz", whole=whole)
    paths = [tmp_path / str(number) for number in range(len(wholes))]
    assert run_python(3, "-m", "mpi4py", "-c", LOADING, *paths).status == 0
