# Everything here is declared in cma_policy.pxd, for compiled callers.
