# Everything here is declared in postponed.pxd, for compiled callers.
