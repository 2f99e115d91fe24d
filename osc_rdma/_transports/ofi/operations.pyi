# Everything here is declared in operations.pxd, for compiled callers.
