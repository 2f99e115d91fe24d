"""The parts of `osc_rdma.direct`."""
