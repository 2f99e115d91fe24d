import shutil
from pathlib import Path

import pytest
from support.plugins import search_path


@pytest.fixture
def install(tmp_path):
    """Make a distribution of `odd_transports` with these entry points, and return the path that has it."""

    def make(**entry_points):
        metadata = tmp_path / "odd_transports-1.0.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: odd_transports\nVersion: 1.0\n")
        lines = [f"{name} = odd_transports:{value}" for name, value in entry_points.items()]
        (metadata / "entry_points.txt").write_text("\n".join(["[osc_rdma.transports]", *lines]))
        shutil.copy(Path(__file__).with_name("odd_transports.py"), tmp_path)
        return search_path(tmp_path)

    return make
