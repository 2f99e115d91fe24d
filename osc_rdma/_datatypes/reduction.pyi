# Everything here is declared in reduction.pxd, for compiled callers.
