"""Give osc_rdma to the Python processes that the program spawns."""
