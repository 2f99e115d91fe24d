"""Benchmarks of `osc_rdma.Win` beside the native window. Run `python -m benchmarks --help` from the repository root."""
