"""For authors of transports: the conformance suite, `python -m osc_rdma.testing NAME`, and the `strict` transport."""
