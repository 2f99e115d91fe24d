# Everything here is declared in accumulate.pxd, for compiled callers.
