# Everything here is declared in accesses.pxd, for compiled callers.
