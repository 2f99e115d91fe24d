# Everything here is declared in operation.pxd, for compiled callers.
