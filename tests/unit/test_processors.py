"""The processors that the agent may use."""

import mmap
import os

from osc_rdma._system import mappings, processors


def test_they_are_found_while_a_file_with_a_name_in_another_encoding_is_mapped(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_PROC_BIND", "true")
    path = tmp_path / os.fsdecode(b"caf\xe9 au lait")
    path.write_bytes(b"data")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ):
        assert str(path) in mappings.paths()
        assert processors.allowed() >= os.sched_getaffinity(0)
